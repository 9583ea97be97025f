"""The block store: parsed data on disk. docs/reference/formats.md describes the file."""
