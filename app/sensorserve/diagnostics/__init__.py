"""Checks and times every op in the op table, on the hardware at hand."""
