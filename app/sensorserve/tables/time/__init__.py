"""Finds and parses a table's timestamps."""
