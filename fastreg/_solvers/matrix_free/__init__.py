"""Solvers for problems too wide for a p x p matrix."""
