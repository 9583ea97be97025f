"""Dual coordinate ascent over regrouped windows and a working set of rows."""
