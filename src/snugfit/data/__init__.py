"""Readers, the block store and windows. Knows no model."""
