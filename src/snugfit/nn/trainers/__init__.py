"""A plan inside the training loop of a framework, with one file for each."""
