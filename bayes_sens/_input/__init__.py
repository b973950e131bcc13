"""Reading and checking the data frames and formulas that users bring."""
