"""Passes over rows: tables, tiles, per-tile reductions, partitioning and the thread pool."""
