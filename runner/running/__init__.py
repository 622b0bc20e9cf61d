"""Runs a model over a dataset: for validation, for test sets and for new input."""
