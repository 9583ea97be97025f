"""What the user trains: the model, its blocks and batches, and its processes."""
