"""Running a step under a strategy."""
