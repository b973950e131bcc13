"""Measurement error and misclassification."""
