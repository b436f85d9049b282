"""Measures finished models against true values. It needs no training code."""
