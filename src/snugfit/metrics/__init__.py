"""Metrics of ranked scores, in bounded memory. Knows no model."""
