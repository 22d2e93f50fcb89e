from fastreg._engine.row_source import RowSource
from fastreg._inference.meat import CovarianceEstimator
from fastreg._model.covariance_types import SolverPrecision
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats

def is_score_in_range(log10_square: float) -> bool: ...

class RobustStdErrors:
    meats: Floats
    std_errors: Floats
    condition: float
    def __init__(self, solution: Solution, spec: ModelSpec) -> None: ...
    def find_out_of_range_column(self, intercept: bool) -> int: ...
    def sum_scores(
        self,
        source: RowSource,
        whitens_rows: bool,
        estimator: CovarianceEstimator,
        precision: SolverPrecision,
    ) -> bool: ...
    def load_stored_meats(self) -> None: ...
