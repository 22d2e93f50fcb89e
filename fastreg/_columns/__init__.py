"""Conversion of arrays, series, frames and sparse matrices to numeric or categorical columns."""
