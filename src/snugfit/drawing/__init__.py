"""Self-contained pages and their charts. Knows no model."""
