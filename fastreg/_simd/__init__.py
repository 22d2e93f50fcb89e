"""Cython, compiled once for each CPU target: the arithmetic on one tile of rows."""
