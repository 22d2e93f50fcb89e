"""Least squares by the Cholesky factorisation of the Gram matrix."""
