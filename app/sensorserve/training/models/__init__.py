"""The models that `train` fits, and their conversion to a graph."""
