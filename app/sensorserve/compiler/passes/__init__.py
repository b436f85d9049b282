"""Rewrites a Graph, and fuses its row-wise calls into row programs."""
