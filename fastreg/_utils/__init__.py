"""Process-level helpers: the call stack, optional imports, resource limits and scalar validation."""
