"""The driver loop, over two routes: dual coordinate ascent and Newton's method."""
