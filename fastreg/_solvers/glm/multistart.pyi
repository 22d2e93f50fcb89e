from fastreg._engine.row_source import RowSource
from fastreg._model.families import FamilyCode
from fastreg._model.solution import NullModel
from fastreg._solvers.glm.newton import Newton
from fastreg._utils.array_types import Floats

def has_concave_likelihood(family_code: FamilyCode) -> bool: ...
def find_better_start(fit: Newton, source: RowSource, null_model: NullModel) -> Floats | None: ...
