"""Converts models from and to other formats, and checks the result."""
