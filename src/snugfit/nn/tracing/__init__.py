"""Watching one forward and backward pass, to learn when each tensor lives."""
