"""Data that the workers of a Dask cluster parse and keep."""
