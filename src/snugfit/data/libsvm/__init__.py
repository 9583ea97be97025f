"""The LIBSVM text format."""
