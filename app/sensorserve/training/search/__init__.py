"""Chooses the lags and the hyperparameters on the validation folds."""
