"""Batched regressions: one fit for each group of rows or each rolling window."""
