"""Incomplete contingency tables."""
