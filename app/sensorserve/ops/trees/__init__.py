"""Tree ensembles: their description as tensors, and the op that a graph calls."""
