"""Turns a module into row programs and the calls that remain, for inference.

`frontend` traces the module into a Graph, `passes` rewrite and fuse it, and `runtime` runs it.
"""
