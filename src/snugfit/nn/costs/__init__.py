"""The cost model: from a trace and some techniques to a `Prediction` of memory and time."""
