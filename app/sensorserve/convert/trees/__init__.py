"""Reads the tree ensembles of LightGBM, XGBoost and scikit-learn, through Treelite."""
