"""The cases, one module per area. A module's first line titles its table, and CASES lists its rows."""

from importlib import import_module

from ..harness import Case

_MODULES = (
    "least_squares",
    "linear_algebra",
    "glm",
    "families",
    "lasso",
    "paths",
    "descent",
    "tables",
    "formulas",
    "fixed_effects",
    "leverages",
    "post_estimation",
    "dependent_errors",
    "many",
    "scans",
    "batch_results",
    "windows",
    "layouts",
    "estimators",
    "streams",
    "resources",
)
AREAS = {name: import_module(f"{__name__}.{name}") for name in _MODULES}


def select_cases(filters: list[str]) -> list[tuple[str, Case]]:
    """Each (area, case) whose "area/name" contains one of the filters, or all if there are none."""
    return [
        (area, case)
        for area, module in AREAS.items()
        for case in module.CASES
        if (
            case.key in filters
            if case.opt_in
            else any(text in f"{area}/{case.name}" for text in filters or [""])
        )
    ]
