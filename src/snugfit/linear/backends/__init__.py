"""The arithmetic of a pass, on the CPU: coordinate ascent, Gram matrices, quadratic models."""
