"""The ways to run the arithmetic of a pass. There is one: Numba on the CPU."""
