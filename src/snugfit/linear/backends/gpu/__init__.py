"""A GPU as a backend: PyTorch's memory and streams, and Triton's kernels. Imported on demand."""
