"""Connects the running service to the database of lab values and predictions."""
