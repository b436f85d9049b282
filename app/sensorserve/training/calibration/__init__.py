"""Calibrates a fitted model's intervals, sensor limits and correction."""
