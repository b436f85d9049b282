"""Rewrites a Graph, and fuses its calls into plans."""
