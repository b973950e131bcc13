"""Biases of a meta-analysis."""
