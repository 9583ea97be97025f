"""The slower tier: files for a CPU, and pinned host memory for a GPU."""
