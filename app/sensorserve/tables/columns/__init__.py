"""Parses cells into typed columns, and works out what each column is for."""
