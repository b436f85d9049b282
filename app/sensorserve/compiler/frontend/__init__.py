"""Traces a module into a Graph."""
