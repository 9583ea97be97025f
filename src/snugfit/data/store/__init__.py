"""The block store: parsed data on disk. docs/formats.md describes the file."""
