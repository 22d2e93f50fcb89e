"""Solvers for L1 penalties, penalty factors and bounds."""
