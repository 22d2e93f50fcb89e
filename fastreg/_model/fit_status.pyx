"""The status codes of fit_status.pxd, for Python."""
