"""Plots. Each takes and returns matplotlib axes, and leaves global settings alone."""
