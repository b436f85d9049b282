"""Reads each file format into cells, and finds the header."""
