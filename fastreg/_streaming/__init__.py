"""Chunked input from a function, files or a Dask cluster, presented to the solvers as a Problem."""
