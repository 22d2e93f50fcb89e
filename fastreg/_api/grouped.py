"""The public function that fits one model for each group."""

from typing import Any

import numpy as np

from fastreg._api.options import build_spec, read_start_params
from fastreg._api.penalty_options import BoundsOption, ColumnValuesOption
from fastreg._batch.batch_input import (
    N_PROGRESS_STAGES,
    build_batch_dataset,
    build_group_index,
    build_result_fields,
    read_groups,
)
from fastreg._batch.fallback_solver import FallbackSolver
from fastreg._batch.group_solver import fit_groups
from fastreg._batch.result_buffer import PENDING, BatchResultBuffer
from fastreg._batch.target_blocks import fit_target_blocks
from fastreg._columns.data_arguments import DataArguments
from fastreg._design.dataset import Dataset
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._model.covariance_types import CLASSICAL, CovTypeOption
from fastreg._model.families import INITIAL_THETA, FamilyArgument, LinkName, resolve_family
from fastreg._model.specification import Dispersion, MissingPolicy, WeightKind
from fastreg._results.grouped_fits import GroupedFits
from fastreg._utils.foreign_spellings import explain_foreign_keywords
from fastreg._utils.progress import open_progress_bar
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_flag, check_single_target
lazy from fastreg._batch.group_keys import GroupKeys
lazy from fastreg._solvers.elastic_net.column_penalty import resolve_penalty

# The approximate number of p x p matrices in the solvers of two threads.
_N_MATRICES = 24


@set_public_module
@explain_foreign_keywords
def grouped(
    X: Any,
    y: Any = None,
    groups: Any = None,
    *,
    family: FamilyArgument = "gaussian",
    link: LinkName | None = None,
    start: Any = None,
    tol: float = 1e-6,
    max_iter: int = 100,
    dispersion: Dispersion = None,
    firth: bool = False,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    weight_kind: WeightKind = "precision",
    offset: Any = None,
    l1: float = 0.0,
    l2: float = 0.0,
    penalty_factors: ColumnValuesOption | None = None,
    standardize: bool = False,
    bounds: BoundsOption | None = None,
    cov_type: CovTypeOption = "classical",
    clusters: Any = None,
    time: Any = None,
    max_lag: int | None = None,
    missing: MissingPolicy = "raise",
    threads: int | None = None,
    progress: bool = False,
) -> GroupedFits:
    """Fit least squares or a GLM to each group of rows.

    A group that cannot be fitted does not affect the others: its `status` gives the reason, with no warning.

    Parameters
    ----------
    groups
        A label of any type for each row, in any order, or the name of a column or a pandas index level. For
        several keys, a list of names, or a list, dict or table of columns.

    The other parameters are those of `ols` and `glm`, and apply within each group.

    Examples
    --------
    >>> import fastreg as fr
    >>> fits = fr.grouped([0, 0, 1, 1, 2, 2, 5], [1, 5, 3, 4, 5, 3, 9], list("abababc"))
    >>> fits.params.round(2)
    array([[ 1.,  2.],
           [ 5., -1.],
           [ 9., nan]])
    >>> fits.status.tolist()
    ['ok', 'ok', 'too_few_rows']
    """
    if groups is None:
        raise TypeError("groups is missing: pass a label for each row, or the name of a column")
    arguments = DataArguments(X, y, data, weights, offset, clusters, time)
    resolved_family = resolve_family(family, link, allows_estimated_theta=True)
    spec = build_spec(
        arguments, resolved_family, "least squares" if resolved_family.is_linear else "IRLS", tol=tol,
        max_iter=max_iter, dispersion=dispersion, firth=firth, intercept=intercept, weight_kind=weight_kind,
        l2=l2, cov_type=cov_type, max_lag=max_lag, missing=missing,
        l1=l1, penalty_factors=penalty_factors, standardize=standardize, bounds=bounds,
    )  # fmt: skip
    context = ExecutionContext(threads)
    dataset = build_batch_dataset(arguments, groups, spec, _N_MATRICES)
    labels, codes, group_keys = read_groups(groups, X if data is None else data, dataset)
    group_index = build_group_index(codes, len(labels), dataset, context)
    table = dataset.table
    if not resolved_family.is_linear:
        check_single_target(table.n_targets)
    if start is not None:
        start = read_start_params(start, table.width, dataset.intercept)
    spec = spec.bind_data(dataset.intercept, table.offset is not None)
    columns = None if spec.penalty.is_uniform_ridge else resolve_penalty(spec.penalty, dataset.schema)

    keys = None
    if spec.covariance.kind in ("cluster", "HAC"):
        keys = GroupKeys(dataset, spec.covariance, codes, group_index, context)
    # The compiled solver has no multi-way covariance, so it only finds the groups that have estimates.
    is_multiway = keys is not None and keys.is_multiway

    compiled_spec = spec._replace(covariance=CLASSICAL) if is_multiway else spec
    if resolved_family.estimates_theta:
        # The compiled loop only validates and counts the rows of each group.
        compiled_spec = compiled_spec.bind_theta(INITIAL_THETA)._replace(max_iter=1)

    def fit_block(block: Dataset) -> BatchResultBuffer:
        table = block.table
        results = BatchResultBuffer(len(labels), table.width, table.n_targets, spec)
        if keys is not None:
            results.fields["test_df"] = keys.min_counts - 1.0
        with open_progress_bar(check_flag(progress, "progress"), len(labels), "groups") as advance_progress:
            fit_groups(
                table,
                group_index,
                None if is_multiway else keys,
                results,
                compiled_spec,
                columns,
                start,
                context,
                N_PROGRESS_STAGES if progress else 1,
                advance_progress,
            )
        if is_multiway:
            results.fields["std_errors"][:] = np.nan
            results.fields["codes"][results.fields["df_resid"] > 0] = PENDING
        if resolved_family.estimates_theta:
            _defer_theta_fits(results)
        # The compiled solver gives a negative code to the groups that it cannot fit.
        if results.get_min_status_code() < 0:
            FallbackSolver(block, spec, start, results).fit_pending_groups(
                group_index, keys, context, progress
            )
        return results

    results = fit_target_blocks(dataset, spec, context, fit_block)
    return GroupedFits(groups=labels, group_keys=group_keys, **build_result_fields(results, dataset, spec))


def _defer_theta_fits(results: BatchResultBuffer) -> None:
    """Discard the estimates in `results`, and leave each valid group that has rows to the single-fit solvers."""
    fields = results.fields
    for name in fields.keys() & {"df_resid", "estimates", "deviance", "std_errors"}:
        fields[name][:] = np.nan
    fields["codes"][(fields["codes"] >= 0) & (fields["n_obs"] > 0)] = PENDING
    fields["thetas"] = np.full((len(fields["codes"]), 2), np.nan)
