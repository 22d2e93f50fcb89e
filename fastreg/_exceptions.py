"""The public error and warning classes for collinearity and separation."""


class CollinearityWarning(UserWarning):
    """A column is a linear combination of earlier columns, so it was excluded from the fit."""

    __module__ = "fastreg"


class SeparationWarning(UserWarning):
    """Some estimates are infinite, because they predict some outcomes perfectly."""

    __module__ = "fastreg"


class SeparationError(ValueError):
    """Every outcome is predicted perfectly, so no estimate is finite."""

    __module__ = "fastreg"
