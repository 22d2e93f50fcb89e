from fastreg._engine.thread_pool import ExecutionContext
from fastreg._solvers.fixed_effects.level_groups import LevelGroups
from fastreg._utils.array_types import Floats

class SchurComplement:
    def __init__(self, groups: LevelGroups, context: ExecutionContext) -> None: ...
    def set_weights(self, weights: Floats | None, level_weights: Floats) -> None:
        """`weights` has an entry for each row of the table, and `level_weights` their sum in each level."""
