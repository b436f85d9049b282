"""Analyses a Graph, and rewrites it into one that computes the same."""
