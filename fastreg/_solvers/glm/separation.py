"""Apply the separation detector to a Reparameterization."""

import numpy as np

from fastreg._solvers.glm.reparameterization import Reparameterization
from fastreg._utils.array_types import Floats
lazy from fastreg._solvers.glm.separation_detector import SeparationDetector, compute_infinite_limits


def find_separation(
    coordinates: Reparameterization, step: Floats, n_rows: float, deviance_threshold: float | None
) -> tuple[Reparameterization, float]:
    """Return `coordinates`, plus any separating direction that `step` reveals, and the number of active rows.

    `SeparationDetector.add_direction` describes the search and `deviance_threshold`.
    """
    candidate, step = coordinates.copy_in_unweighted_basis(step)
    detector = SeparationDetector(candidate.spec, len(step), len(candidate.directions) + 1)
    if (found := detector.run(candidate.source, candidate, step, n_rows, deviance_threshold)) is None:
        return coordinates, n_rows
    direction, candidate.coef, candidate.excluded, null_vectors = found
    candidate.directions = np.vstack([candidate.directions, direction])
    candidate.null_space = np.vstack([candidate.null_space, null_vectors])
    return candidate, detector.n_active_rows


def find_infinite_limits(coordinates: Reparameterization, unscaled_std_errors: Floats) -> Floats:
    """+inf or -inf for each raw parameter that the active rows do not determine, and 0 for the others."""
    return compute_infinite_limits(
        coordinates.map_to_shifted(coordinates.directions),
        coordinates.map_to_shifted(coordinates.null_space),
        coordinates.shift,
        unscaled_std_errors,
    )
