"""The `snugfit` command. It parses and prints."""
