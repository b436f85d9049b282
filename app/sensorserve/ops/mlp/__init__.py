"""A whole multilayer perceptron in one kernel call."""
