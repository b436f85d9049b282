"""Reads users' text, Excel and Parquet files into named numeric columns."""
