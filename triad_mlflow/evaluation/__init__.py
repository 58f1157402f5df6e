"""Validation of a model on a data set: accumulators, metrics, findings and policy checks."""
