"""Outcomes that are missing not at random."""
