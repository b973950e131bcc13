"""Heckman's selection model."""
