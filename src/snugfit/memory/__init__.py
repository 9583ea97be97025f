"""Limits, readings of memory, buffer pools, spill files and system calls. Knows only bytes."""
