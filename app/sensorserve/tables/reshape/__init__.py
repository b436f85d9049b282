"""Pivots, resamples and concatenates tables."""
