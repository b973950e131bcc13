"""Averages over rows: their sampling error, and a few rows that stand in for many."""
