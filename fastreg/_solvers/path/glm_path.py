"""A GLM path and its cross-validation, for columns that are few enough for a Hessian."""

from functools import partial
from itertools import batched

import numpy as np

from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._model.solution import Solution
from fastreg._solvers.coefficient_shift import unshift_coefficients
from fastreg._solvers.elastic_net.column_penalty import resolve_penalty
from fastreg._solvers.glm.multistart import has_concave_likelihood
from fastreg._solvers.path.folds import NO_FOLD, FoldedProblem
from fastreg._solvers.path.glm_passes import GlmPasses
from fastreg._solvers.path.model_window import PASSES_PER_MODEL, ModelWindow, WindowSettings
from fastreg._solvers.path.moments import iterate_training_moments
from fastreg._solvers.path.null_fit import (
    check_null_scores,
    create_kkt_test,
    find_free_columns,
    fit_null_model,
    restrict_to_unpenalized,
)
from fastreg._solvers.path.training_set import (
    Estimator,
    TrainingSet,
    build_grid,
    build_training_set,
    choose_group_size,
    find_null_strength,
    fit_training_set,
    reshift_solution,
)
from fastreg._solvers.problem_interface import Capability
from fastreg._utils.array_types import Floats
from fastreg._utils.progress import ProgressCallback

# The models that each pass starts, in all training sets together. More would start farther from their anchors, and
# fewer would spend a pass mostly on loading rows, which costs far more in a stream.
_STARTS_PER_PASS, _STREAM_STARTS_PER_PASS = 6, 64
_MAX_STRENGTHS_PER_PASS = 8
_MATRICES_PER_SET = 2 * (PASSES_PER_MODEL + 1) + 3  # a matrix and a factor for each slot, and the nodes


class GlmPath:
    def __init__(self, folded: FoldedProblem, spec: PathSpec, estimate: Estimator) -> None:
        self.folded, self.spec, self.estimate = folded, spec, estimate
        problem, model = folded.problem, spec.model
        columns = resolve_penalty(model.penalty, problem.schema)
        self.null_model = fit_null_model(problem, model)
        self.sets = [
            build_training_set(
                fold,
                moments.weight / self.null_model.total_weight,
                columns,
                moments.compute_std_devs(),
                model,
            )
            for fold, moments in zip(
                folded.held_out_folds, iterate_training_moments(folded.statistics), strict=True
            )
        ]
        self.shift = problem.source.compute_center()[:-1] * model.intercept
        self.passes = GlmPasses(model.family.code, self.shift, has_concave_likelihood(model.family.code))

    def solve(self, advance: ProgressCallback) -> PathSolution:
        folded, null_model, size = self.folded, self.null_model, len(self.shift)
        settings, strengths, stop_reason = self._solve_unpenalized()
        fold_deviances = []
        for group in batched(self.sets, choose_group_size(size, _MATRICES_PER_SET), strict=False):
            is_in_memory = Capability.RANDOM_ACCESS in folded.problem.capabilities
            n_starts = min(
                _STARTS_PER_PASS if is_in_memory else _STREAM_STARTS_PER_PASS,
                choose_group_size(size, 2 * PASSES_PER_MODEL),
            )
            n_starts = min(max(n_starts // len(group), 1), _MAX_STRENGTHS_PER_PASS)
            window = ModelWindow(settings._replace(starts_per_pass=n_starts), group, strengths)
            window.run(advance)
            strengths, stop_reason = strengths[: window.n_strengths], window.stop_reason or stop_reason
            coef, folds = window.solutions[:, : len(strengths)], window.held_out_folds.tolist()
            statistics = list(folded.sum_chunks(partial(self.passes.compute_deviances, coef, folds)))
            if folds[0] == NO_FOLD:
                full_coef, violations, n_iter = coef[0].copy(), window.violations[0], window.n_iter[0]
                deviances, pearson_chi2 = statistics.pop(0)
            fold_deviances += [fold_statistics[0] for fold_statistics in statistics]
        kept = slice(len(strengths))
        return PathSolution(
            strengths=strengths,
            coef=full_coef[kept],
            deviances=deviances[kept],
            pearson_chi2=pearson_chi2[kept],
            n_iter=n_iter[kept],
            kkt_violations=violations[kept],
            fold_deviances=np.reshape([values[kept] for values in fold_deviances], (-1, len(strengths))).T,
            fold_weights=np.array(
                [part.high_low[0, 0, 0] for part in folded.statistics[: len(fold_deviances)]]
            ),
            null_solution=null_model.build_solution(
                np.zeros(size), 0.0, np.append(self.shift, 0), null_model.deviance, 0
            ),
            stop_reason=stop_reason,
        )

    def _solve_unpenalized(self) -> tuple[WindowSettings, Floats, str | None]:
        """Fit the intercept and the unpenalised columns, and choose the strengths from their scores."""
        folded, model, null_model, columns = (
            self.folded,
            self.spec.model,
            self.null_model,
            self.sets[0].columns,
        )
        coef = np.zeros(len(self.shift))
        coef[0] = null_model.intercept
        if find_free_columns(columns).size:
            restricted = restrict_to_unpenalized(model, columns)
            coef = reshift_solution(
                fit_training_set(self.estimate, folded, NO_FOLD, restricted, None), self.shift
            )
        scores = folded.sum_chunks(partial(self.passes.compute_scores, coef[None], np.array([NO_FOLD])))[0]
        check_null_scores(scores, model)
        curvatures = np.empty(0)
        if not self.spec.l1_ratio:
            curvatures = folded.sum_chunks(partial(self.passes.compute_hessians, coef, [NO_FOLD]))[
                0
            ].diagonal()
        null_strength = find_null_strength(self.spec.l1_ratio, columns, scores)
        create_test = partial(create_kkt_test, model, null_model, self.shift)
        settings = WindowSettings(
            folded, self.spec, self.passes, self._fit_single, coef, null_strength, create_test, 1
        )
        return settings, *build_grid(self.spec, columns, scores, curvatures, null_model.n_rows)

    def _fit_single(self, training: TrainingSet, strength: float, start: Floats) -> Solution:
        model, raw_start = (
            self.spec.get_model_at(strength * training.share),
            unshift_coefficients(start, self.shift),
        )
        return fit_training_set(self.estimate, self.folded, training.held_out_fold, model, raw_start)
