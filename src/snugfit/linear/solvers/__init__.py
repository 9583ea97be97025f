"""The driver loop, and dual coordinate ascent over windows and a working set."""
