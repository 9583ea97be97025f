"""A few rows as Python values, encoded as a table's are but without Arrow or Numba."""
