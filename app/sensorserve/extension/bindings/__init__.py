"""Calls the libraries' C functions, and CUDA graphs, from Python."""
