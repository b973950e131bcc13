"""Copas and Eguchi's (2005) results, as functions of arrays."""
