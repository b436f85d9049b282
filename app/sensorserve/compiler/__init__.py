"""Turns a module into plans and the calls that remain, for inference.

`frontend` traces the module into a Graph, `passes` rewrite it and fuse it by the rules of
`lowering`, and `runtime` runs it.
"""
