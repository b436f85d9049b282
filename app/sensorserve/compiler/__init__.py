"""Turns a module into row programs and the calls that remain, for inference.

`capture` and `backend` make a Graph, `simplify` leaves one form of each layer, `lower` gathers runs
of row-wise calls into programs, and `Compiled` runs the result.
"""
