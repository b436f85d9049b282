"""Filters rows, and joins lab results to them by time."""
