"""Trains a model from a table, calibrates it, and publishes it to the model folder."""
