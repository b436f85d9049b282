"""Turns a loaded model and a request into a result. There is no event loop here."""
