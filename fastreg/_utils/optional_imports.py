"""Optional libraries, imported on first use and recognised without an import."""

import sys
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

_DISTRIBUTION_NAMES = {"sklearn": "scikit-learn"}


def import_optional_dependency(module: str, feature: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the distribution that `feature` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        library = _DISTRIBUTION_NAMES.get(package, package)
        raise ImportError(f"{feature} needs {library}: pip install {library}") from error


def is_library_instance(value: Any, library: str, *class_names: str) -> bool:
    """Whether `value` is an instance of one of the named classes of `library`, which is not imported."""
    return is_library_subclass(value.__class__, library, class_names)


@lru_cache(maxsize=1024)
def is_library_subclass(value_type: type, library: str, class_names: tuple[str, ...]) -> bool:
    """Whether `value_type` is a subclass of one of the named classes of `library`, which is not imported."""
    module = sys.modules.get(library)
    # The module may be partially initialised, if another thread is importing it.
    return issubclass(value_type, tuple(getattr(module, name, ()) for name in class_names))
