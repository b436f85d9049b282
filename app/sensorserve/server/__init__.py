"""Processes, the port, connection limits and the socket end of the fast path.

This is the only package that may use uvicorn's internals.
"""
