"""The calls that every problem and fit offers."""
