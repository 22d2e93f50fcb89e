"""Generalised linear models by Newton's method."""
