"""Trains a model from a table, evaluates it and writes its report."""
