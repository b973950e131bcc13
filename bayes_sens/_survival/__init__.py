"""Times to an event, with censoring that may be informative."""
