"""Passes on a GPU. Only `executor`, `libraries` and `budget` can be imported without PyTorch."""
