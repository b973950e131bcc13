"""Arrays, errors and the terms in which a model is stated."""
