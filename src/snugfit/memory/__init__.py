"""Limits, the meter, buffer pools and spill files. Knows only bytes."""
