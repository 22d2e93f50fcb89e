"""Point estimation, in terms of passes over a problem's rows."""
