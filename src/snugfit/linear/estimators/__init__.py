"""scikit-learn estimators: thin wrappers over `fitting` and the fitted model."""
