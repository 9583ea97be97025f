"""Linear models that stream their data and certify their result."""
