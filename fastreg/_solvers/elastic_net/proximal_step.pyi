class ProximalStep:
    diverging_column: int
