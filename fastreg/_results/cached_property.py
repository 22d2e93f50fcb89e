"""Read-only properties that are computed on first access and stored in the instance's `_cache`."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    # As aliases of `property`, the decorators keep the return type and may override a plain property.
    cached_readonly = property
    cached_readonly_no_warnings = property
else:

    def cached_readonly(compute: Callable[[Any], Any]) -> property:
        """Cache the value of `compute`. An array becomes read-only, and a NumPy scalar a Python scalar."""
        name = compute.__name__

        @wraps(compute)
        def get_value(self: Any) -> Any:
            if name not in self._cache:
                value = compute(self)
                if isinstance(value, np.ndarray) and value.ndim:
                    value.setflags(False)
                self._cache[name] = value.item() if isinstance(value, np.generic) else value
            return self._cache[name]

        return property(get_value)

    def cached_readonly_no_warnings(compute: Callable[[Any], Any]) -> property:
        """`cached_readonly` without NumPy's warnings, for values that degenerate fits make non-finite."""

        @wraps(compute)
        def compute_without_warnings(self: Any) -> Any:
            with np.errstate(divide="ignore", invalid="ignore"):
                return compute(self)

        return cached_readonly(compute_without_warnings)
