"""Newton's method on streamed Gram matrices, with L-BFGS for what they leave out."""
