"""The names of a model's parameters, made unique."""


def list_parameter_names(column_names: tuple[str, ...], intercept: bool) -> tuple[str, ...]:
    """The intercept's name, then `column_names`. A repeated name gets a suffix ".1", ".2", ..., as in R."""
    names = ("Intercept",) * intercept + column_names
    reserved_names = set(names)
    if len(reserved_names) == len(names):
        return names
    unique_names: dict[str, None] = {}
    for name in names:
        candidate, suffix = name, 0
        while candidate in unique_names or (suffix and candidate in reserved_names):
            suffix += 1
            candidate = f"{name}.{suffix}"
        unique_names[candidate] = None
    return tuple(unique_names)
