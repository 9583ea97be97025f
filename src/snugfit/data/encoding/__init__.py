"""Encoding: from the cells of a table to features. docs/data.md gives the rules."""
