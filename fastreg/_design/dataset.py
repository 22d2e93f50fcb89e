"""The validated input of one fit: the table that the kernels read, and the schema of its columns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastreg._design.invalid_values import OutcomePredicate, check_table_values
from fastreg._design.key_columns import NO_KEYS, KeyColumn, Keys
lazy from fastreg._design.schema import Schema
lazy from fastreg._engine.table import Table


class DeferredContrasts[T](NamedTuple):
    """The `schema` with a formula's contrasts, and a function that returns the rows with their dense columns."""

    schema: Schema
    build_dense: Callable[[], T]


class Dataset:
    """A table with its schema.

    If `is_single_target`, results have no target axis. `clusters` holds each row's code in the first
    cluster key of `keys`, which has `n_clusters` levels. `first_row` is added to the row numbers in error messages.
    `pandas_indexes` holds an ``(argument_name, index)`` pair for each pandas argument. If
    `deferred_contrasts` is not None, `table` and `schema` have treatment coding in place of those contrasts.
    """

    __slots__ = (
        "clusters",
        "deferred_contrasts",
        "first_row",
        "intercept",
        "is_single_target",
        "keys",
        "n_clusters",
        "pandas_indexes",
        "schema",
        "table",
    )  # fmt: skip

    def __init__(
        self,
        table: Table,
        schema: Schema,
        intercept: bool,
        is_single_target: bool,
        pandas_indexes: Sequence[tuple[str, Any]] = (),
    ) -> None:
        self.pandas_indexes = pandas_indexes
        self.table = table
        self.schema = schema
        self.intercept = intercept
        self.is_single_target = is_single_target
        self.clusters: NDArray[Any] | None = None
        self.keys: Keys[KeyColumn] = NO_KEYS
        self.n_clusters = 0
        self.first_row = 0
        self.deferred_contrasts: DeferredContrasts[Dataset] | None = None

    def check_values(self, is_valid_outcome: OutcomePredicate | None = None, outcome_rule: str = "") -> None:
        """Raise ValueError for the first missing, infinite or out-of-range value.

        If `is_valid_outcome` is False for a value of y, the message says that y must be `outcome_rule`.
        """
        check_table_values(self.table, self.schema, self.first_row, is_valid_outcome, outcome_rule)
