"""The kernels of linear models on a GPU."""
