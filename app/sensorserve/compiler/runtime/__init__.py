"""Runs a lowered Graph."""
