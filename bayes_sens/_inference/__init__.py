"""Bounds and posterior draws for any family."""
