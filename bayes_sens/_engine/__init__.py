"""The machinery that every family shares: estimates, bounds, models and samplers."""
