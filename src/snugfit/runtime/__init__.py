"""What every job runs on: its limit and threads, compiled kernels, progress, safe writes."""
