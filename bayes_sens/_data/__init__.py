"""From data frames and formulas to samples."""
