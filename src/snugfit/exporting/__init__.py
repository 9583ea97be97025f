"""A model with its encoding as one expression, written as ONNX or as SQL."""
