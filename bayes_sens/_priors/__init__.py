"""Reading priors, and evaluating them without compiling."""
