"""`auto_features`: choosing curves, pairs, the weight of text and the penalty on held-out rows."""
