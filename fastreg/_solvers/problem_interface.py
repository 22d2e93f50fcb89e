"""The interface through which the solvers read rows."""

from abc import ABC, abstractmethod
from enum import Flag, auto
from typing import NoReturn

lazy from fastreg._design.dataset import DeferredContrasts
lazy from fastreg._design.key_columns import KeyColumn, Keys
lazy from fastreg._design.schema import Schema
lazy from fastreg._engine.row_source import RowSource
lazy from fastreg._engine.table import Table
lazy from fastreg._engine.thread_pool import ExecutionContext
lazy from fastreg._model.families import Family
lazy from fastreg._model.penalties import Penalty
lazy from fastreg._model.solution import Solution
lazy from fastreg._model.specification import ModelSpec
lazy from fastreg._solvers.least_squares.cholesky_solver import LeastSquaresSolver
lazy from fastreg._utils.array_types import Floats


class Capability(Flag):
    """The access to its rows that a problem supports in addition to their Gram matrix."""

    NONE = 0
    REPEATED_PASSES = auto()  # `source` runs any pass
    RANDOM_ACCESS = auto()  # `table` holds exactly the problem's rows, for products with X


class Problem(ABC):
    """Rows with their schema. `source` and `table` exist only with the matching capability."""

    __slots__ = (
        "context",
        "drops_missing",
        "has_offset",
        "intercept",
        "is_single_target",
        "keys",
        "n_clusters",
        "n_targets",
        "schema",
        "source",
        "table",
        "width",
    )  # fmt: skip

    # Whether `keys` have an entry for each cluster of `source`, instead of one for each row of `table`.
    has_cell_keys = False

    capabilities: Capability
    schema: Schema
    source: RowSource
    table: Table
    context: ExecutionContext
    width: int
    n_targets: int
    n_clusters: int
    keys: Keys[KeyColumn]
    intercept: bool
    is_single_target: bool  # results have no axis for the targets
    has_offset: bool
    drops_missing: bool
    has_factors_to_absorb = False  # the rows are as stored, and the model has absorbed effects
    absorbed_rank = 0  # the number of effects that passes have already subtracted from the rows

    @property
    def prefers_scatter(self) -> bool:
        """Whether passes scatter categorical and sparse entries, which is cheap without a matrix."""
        return False

    @abstractmethod
    def solve_gram(self, solver: LeastSquaresSolver, n_targets: int) -> int:
        """Run `solver` on [1, X] and the first `n_targets` targets, and return its LeastSquaresStatus."""

    @abstractmethod
    def check_values(self, family: Family | None = None) -> None:
        """Raise ValueError for the first value that is missing, infinite or outside the range of `family`."""

    def enable_repeated_passes(self) -> bool:
        """Acquire REPEATED_PASSES if the rows can be read again, and return whether the problem has it."""
        return Capability.REPEATED_PASSES in self.capabilities

    def get_deferred_contrasts(self) -> DeferredContrasts[Problem] | None:
        """Return the formula's contrasts if this problem has treatment coding in their place."""
        return None

    def suggest_start(self, penalty: Penalty) -> Floats | None:
        """Return initial GLM coefficients, or None if the solver should estimate them from subsamples."""
        return None

    def solve_absorbed_glm(self, spec: ModelSpec, start: Floats | None) -> Solution:
        """Fit a GLM with an `absorbed_rank`, whose effects change with the weights of each step."""
        raise NotImplementedError

    def count_nested_parameters(self) -> int:
        """Return the part of `absorbed_rank` that belongs to factors nested in a cluster key."""
        return 0

    def describe_column(self, column: int) -> str:
        """Return the name of `column` of [1, X, y] for error messages."""
        if 0 < column <= self.width:
            return f"column {self.schema.names[column - 1]!r} of X"
        return "y" if column else "weights"

    def raise_invalid_column(self, column: int, family: Family | None = None) -> NoReturn:
        """Raise ValueError that explains why the sums of `column` of [1, X, y] are NaN or out of range."""
        self.check_values(family)
        raise ValueError(
            f"the values of {self.describe_column(column)} are too large or too small to square in float64; "
            "rescale them to within 1e-120 to 1e140"
        )

    def raise_no_rows(self) -> NoReturn:
        if self.drops_missing:
            raise ValueError(
                "there are no rows to fit: missing='drop' is set, and no complete row has a positive weight"
            )
        raise ValueError("there are no rows to fit with positive weight")
