"""Fits, and the tables, sentences and files that are made from them."""
