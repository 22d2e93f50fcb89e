"""Regularisation paths and their cross-validation."""
