"""One file for each technique, with its conditions, its price and its application."""
