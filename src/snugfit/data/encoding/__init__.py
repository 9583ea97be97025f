"""Encoding: from the cells of a table to features, such as one-hot levels and scaled numbers."""
