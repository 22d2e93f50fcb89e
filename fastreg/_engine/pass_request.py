"""The parameters of a pass over the rows, in a picklable form."""

from typing import NamedTuple

from fastreg._model.families import FamilyCode
from fastreg._utils.array_types import Floats

# As the `target` of a least squares SANDWICH or CLUSTER_SCORES pass: an outcome of 0, without the offset.
NO_TARGET = -1


class PassSpec(NamedTuple):
    """The Python form of `PassRequest` in reductions.pxd, which documents the fields."""

    kind: int
    n_columns: int
    needs_matrix: bool = True
    use_double_double: bool = False
    needs_max_abs: bool = False
    use_observed_hessian: bool = False
    has_frequency_weights: bool = False
    shift: Floats | None = None
    family: FamilyCode = (0, 0, 0.0)
    target: int = 0
    vectors: Floats | None = None
    n_directions: int = 0
    basis: Floats | None = None
    inverse_cholesky_factor: Floats | None = None
    leverage_power: int = 0
    threshold: float = 0.0
    use_float32_hessian: bool = False
    whitens_scores: bool = False
    tile_step: int = 1
    n_classes: int = 0
