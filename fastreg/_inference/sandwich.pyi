from fastreg._engine.row_source import Source
from fastreg._model.families import FamilyCode
from fastreg._model.solution import Solution
from fastreg._utils.array_types import Floats

class RobustErrors:
    meats: Floats
    errors: Floats
    least_variances: list[float]
    leverage: float
    def __init__(self, solution: Solution, family: FamilyCode, cov_type: str, frequency: bool) -> None: ...
    def extreme_column(self, intercept: bool) -> int: ...
    def sum_scores(
        self, source: Source, precise_factors: tuple[Floats, Floats] | None, scale: float
    ) -> int: ...
    def take_meats(self) -> None: ...
