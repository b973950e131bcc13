"""Local misspecification of any model."""
