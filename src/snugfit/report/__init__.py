"""Results and progress, for people to read."""
