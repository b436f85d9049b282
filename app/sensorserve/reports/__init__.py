"""Writes HTML reports and CSV files."""
