"""The module name under which public functions and classes are pickled and documented."""


def set_public_module[T](definition: T) -> T:
    """Name `fastreg` as the module, so that a pickle that refers to `definition` survives moving its file."""
    definition.__module__ = "fastreg"
    return definition
