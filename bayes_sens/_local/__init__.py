"""Local misspecification as a family."""
