"""Compiles and caches the kernel libraries."""
