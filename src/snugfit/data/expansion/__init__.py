"""Curves, pairs and TF-IDF: features that are made from a table's stored rows as they are read."""
