"""Any PyMC model of the user's, with some of its variables as sensitivity parameters."""
