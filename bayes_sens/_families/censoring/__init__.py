"""Informative censoring of survival times."""
