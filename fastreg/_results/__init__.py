"""The result objects of the public functions. None of them stores rows."""
