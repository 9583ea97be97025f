"""Dual ascent on a GPU. Only `solver` and `passes` can be imported without PyTorch."""
