"""An unmeasured confounder."""
