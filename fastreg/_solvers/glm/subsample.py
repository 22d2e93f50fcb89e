"""A view of some of the tiles of a row source, for warm starts."""

import numpy as np

from fastreg._engine.row_source import CallbackRowSource, RowSource

# A fit of a larger fraction of the rows costs about as much as the passes that its start saves.
_MIN_TILE_STEP = 4


def view_subsample(source: RowSource, n_rows: int) -> RowSource | None:
    """Return evenly spaced tiles with at least about `n_rows` rows, or None unless `source` has many more."""
    tile_step = source.n_resident_rows // n_rows
    if tile_step < _MIN_TILE_STEP:
        return None
    center = source.compute_center()
    return CallbackRowSource(
        lambda pass_spec: source.compute_sums(pass_spec._replace(tile_step=tile_step)),
        source.width,
        center,
        np.zeros_like(center),
        source.context,
    )
