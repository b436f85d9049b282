"""A module as a model file of format 2 holds it: its graph, and sample rows with their outputs."""
