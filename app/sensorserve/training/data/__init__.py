"""Prepares the rows, lag features and folds that models are fitted to."""
