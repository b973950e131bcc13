"""Solvers, searches and interval formulas, which know no model."""
