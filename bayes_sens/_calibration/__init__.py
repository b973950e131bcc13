"""Checking intervals and posteriors against simulations whose truth is known."""
