"""Turns a module into plans and the calls that remain, for inference.

`frontend` traces the module into a Graph, `passes` rewrite it, `lowering` fuses it, and `runtime`
runs it.
"""
