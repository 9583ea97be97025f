"""A package, so that a `tests` that another library has installed cannot take its place."""
