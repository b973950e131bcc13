"""The plots that suit every family."""
