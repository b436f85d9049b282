"""Turns bytes into requests, and results into bytes. It knows nothing of the web framework."""
