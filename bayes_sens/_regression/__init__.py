"""Regression families, and the pieces that they share."""
