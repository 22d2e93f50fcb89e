from fastreg._engine.row_source import RowSource
from fastreg._model.solution import Solution
from fastreg._model.specification import ModelSpec
from fastreg._solvers.elastic_net.column_penalty import ColumnPenalty
from fastreg._solvers.elastic_net.gram_solver import ElasticNetSolver
from fastreg._solvers.elastic_net.proximal_step import ProximalStep
from fastreg._solvers.glm.newton import Newton
from fastreg._solvers.glm.newton_driver import GlmSolver
from fastreg._utils.array_types import Floats

class GlmElasticNet(ElasticNetSolver):
    null_solver: GlmSolver
    newton: Newton
    step_solver: ProximalStep
    def __init__(
        self,
        spec: ModelSpec,
        columns: ColumnPenalty,
        start: Floats | None = None,
        is_suggested_start: bool = False,
    ) -> None: ...
    def get_solution(self, source: RowSource) -> Solution: ...
