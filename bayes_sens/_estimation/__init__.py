"""Estimating equations and their sampling error, written once for every family."""
