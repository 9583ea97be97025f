"""Fitting a model again to a window of files that has moved on, from where its last fit ended."""
