"""Losses, the penalty and the certificates. Nothing here sees the features."""
