"""Losses and the certificate. Nothing here sees the features."""
