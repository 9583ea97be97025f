"""Readers of tables: delimited text, Parquet, Arrow and frames, as batches of columns."""
