"""The GLMs of a path that are in progress, which share their passes over the rows.

A model starts from the most advanced iterate of its training set, and repeats proximal steps with one fixed Hessian.
That is interpolated between two nodes, at each of which one pass gives the Hessians of all training sets. There is
no line search: a model whose KKT violation fails to halve goes to Newton's method, as a single fit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastreg._model.path_solution import PathSpec
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._solvers.path.folds import NO_FOLD, FoldedProblem
from fastreg._solvers.path.glm_passes import GlmPasses
from fastreg._solvers.path.kkt_test import KktTest
from fastreg._solvers.path.quadratic_batch import QuadraticBatch
from fastreg._solvers.path.training_set import (
    TrainingSet,
    describe_early_stop,
    raise_not_optimal,
    reshift_solution,
)
from fastreg._utils.array_types import Floats
from fastreg._utils.progress import ProgressCallback

type Indices = NDArray[np.intp]
# Maps a training set, a strength and a start to a single fit. The start is for the shifted columns.
type SingleFit = Callable[[TrainingSet, float, Floats], Solution]

PASSES_PER_MODEL = 3  # the typical number
_FREE = -1
# The limit on a model's violation halves at each pass. It starts above the violation, and stays within this factor,
# since a step that changes the set of non-zero coefficients can raise it once.
_VIOLATION_SLACK = 2.0
# A training set with a model that needs more passes, as with rare levels, gets Hessians at its own coefficients.
_MAX_SHARED_HESSIAN_PASSES = 6
# An iterate with a larger relative KKT violation is a worse start than the one before it.
_MAX_ANCHOR_VIOLATION = 0.25
# The ratio of the strengths of two nodes, over which the Hessian is nearly linear in the strength. It is also the
# farthest that a model may start from its anchor while other models are in progress.
_NODE_RATIO = 0.45
# Below this relative change of the Hessian's diagonal between two nodes, the next node is twice as far.
_SMALL_CURVATURE_CHANGE = 0.1
# A slot keeps its matrix and its Cholesky factor while the diagonal is within this relative difference.
_NEGLIGIBLE_CURVATURE_CHANGE = 2e-3


class WindowSettings(NamedTuple):
    folded: FoldedProblem
    spec: PathSpec
    passes: GlmPasses
    fit_single: SingleFit
    null_coef: Floats
    null_strength: float  # at which `null_coef` is the solution for all rows
    create_kkt_test: Callable[[TrainingSet], KktTest]
    starts_per_pass: int


class _Node(NamedTuple):
    strength: float
    hessians: Floats
    ratio: float  # to the strength of the next node


class ModelWindow:
    """Solves `strengths` for each of `sets`. Slot i holds a model of set ``i % len(sets)``.

    If a model of a default grid fails to converge, `n_strengths` becomes its index, and `stop_reason` says so.
    """

    def __init__(self, settings: WindowSettings, sets: Sequence[TrainingSet], strengths: Floats) -> None:
        self.settings, self.sets, self.strengths = settings, sets, strengths
        n_sets, size = len(sets), len(settings.null_coef)
        self.n_strengths, self.n_started = len(strengths), 0
        self.stop_reason: str | None = None
        self.solutions = np.empty((n_sets, len(strengths), size))
        self.violations, self.n_iter = np.empty((n_sets, len(strengths))), np.zeros((n_sets, len(strengths)))

        self.n_slots = n_slots = n_sets * (PASSES_PER_MODEL * settings.starts_per_pass + (n_sets > 1))
        self.set_indices = np.arange(n_slots) % n_sets
        self.held_out_folds = np.array([training.held_out_fold for training in sets])
        self.shares = np.array([training.share for training in sets])
        self.strength_indices = np.full(n_slots, _FREE)
        self.coef, self.scores = np.empty((2, n_slots, size))
        self.diagonals = np.full((n_slots, size), np.nan)
        self.limits, self.l1, self.l2 = np.empty((3, n_slots))
        self.takes_step, self.had_single_fit = np.empty((2, n_slots), bool)
        self.has_own_hessian = np.arange(n_sets) == 0
        # One more slot for each set predicts its coefficients at the next node.
        self.batch = QuadraticBatch(n_slots + n_sets, size, settings.folded.problem.context)
        kkt_tests = [settings.create_kkt_test(training) for training in sets]
        for slot in range(n_slots + n_sets):
            self.batch.set_penalty(slot, kkt_tests[slot % n_sets])

        self.anchor_coef = np.tile(settings.null_coef, (n_sets, 1))
        self.anchor_scores = self._compute_scores(self.anchor_coef, self.held_out_folds)
        self.anchor_strengths = np.full(n_sets, np.inf)
        self.first_node = self.last_node = _Node(
            settings.null_strength,
            self._compute_hessians(settings.null_coef[None], np.arange(1)),
            _NODE_RATIO,
        )

    def run(self, advance: ProgressCallback) -> None:
        while True:
            for _ in range(self.settings.starts_per_pass):
                self._start_next_strength()
            if not (active := np.flatnonzero(self.strength_indices != _FREE)).size:
                return
            coef, _ = self.batch.solve(
                active, self.l1[active], self.l2[active], self.coef[active], self.scores[active]
            )
            takes_step = self.takes_step[active]
            self.coef[active[takes_step]] = coef[takes_step]
            advance(self._evaluate_models(active))

    def _compute_scores(self, coef: Floats, held_out_folds: Indices) -> Floats:
        return self.settings.folded.sum_chunks(
            partial(self.settings.passes.compute_scores, coef, held_out_folds)
        )

    def _compute_hessians(self, coef: Floats, sets: Indices) -> Floats:
        """Return a Hessian for each set: at its row of `coef` if it is in `sets`, and otherwise at the first row."""
        task = partial(
            self.settings.passes.compute_node_hessians, coef, sets.tolist(), self.held_out_folds.tolist()
        )
        return self.settings.folded.sum_chunks(task)

    def _split_strength(self, strength: float) -> tuple[Floats, Floats]:
        l1_ratio = self.settings.spec.l1_ratio
        return strength * self.shares * l1_ratio, strength * self.shares * (1 - l1_ratio)

    def _start_next_strength(self) -> None:
        """Start a model for each training set, if each has a free slot and an anchor that is near enough."""
        n_sets, index = len(self.sets), self.n_started
        is_free = (self.strength_indices == _FREE).reshape(-1, n_sets)
        if index >= self.n_strengths or not is_free.any(axis=0).all():
            return
        strength = self.strengths[index]
        anchor_strength = min(self.anchor_strengths.max(), self.settings.null_strength)
        if not is_free.all() and strength < self.last_node.ratio * anchor_strength:
            return
        if strength < self.last_node.strength:
            self._add_node(strength)
        slots = is_free.argmax(axis=0) * n_sets + np.arange(n_sets)
        self._set_hessians(slots, strength)
        self.strength_indices[slots], self.limits[slots], self.had_single_fit[slots] = index, np.inf, False
        self.coef[slots], self.scores[slots] = self.anchor_coef, self.anchor_scores
        self.l1[slots], self.l2[slots] = self._split_strength(strength)
        # A step from the null model could move a coefficient from 0 by rounding error.
        self.takes_step[slots] = (self.held_out_folds != NO_FOLD) | (strength < self.settings.null_strength)
        self.n_started += 1

    def _set_hessians(self, slots: Indices, strength: float) -> None:
        first, last = self.first_node, self.last_node
        fraction = 1.0
        if np.inf > first.strength > strength:
            fraction = (first.strength - strength) / (first.strength - last.strength)
        first_diagonals, last_diagonals = (node.hessians.diagonal(axis1=1, axis2=2) for node in (first, last))
        diagonals = first_diagonals + fraction * (last_diagonals - first_diagonals)
        is_current = abs(diagonals - self.diagonals[slots]) <= _NEGLIGIBLE_CURVATURE_CHANGE * diagonals
        for i in np.flatnonzero(~is_current.all(axis=1)):
            self.batch.set_matrix(slots[i], first.hessians[i], last.hessians[i], fraction)
            self.diagonals[slots[i]] = diagonals[i]

    def _add_node(self, max_strength: float) -> None:
        """Take the Hessians at the coefficients that the anchors predict for a new node."""
        previous, strengths = self.last_node, self.strengths[: self.n_strengths]
        strength = strengths[strengths >= min(previous.strength * previous.ratio, max_strength)][-1]
        l1, l2 = self._split_strength(strength)
        sets = np.flatnonzero(self.has_own_hessian)
        for i in sets.tolist():
            self.batch.set_matrix(self.n_slots + i, previous.hessians[i], previous.hessians[i], 0)
        predicted, _ = self.batch.solve(
            self.n_slots + sets, l1[sets], l2[sets], self.anchor_coef[sets], self.anchor_scores[sets]
        )
        hessians = self._compute_hessians(predicted, sets)
        diagonal, previous_diagonal = hessians[0].diagonal(), previous.hessians[0].diagonal()
        if not (np.isfinite(hessians).all() and (hessians.diagonal(axis1=1, axis2=2) >= 0).all()):
            # The prediction is outside the family's range.
            hessians = previous.hessians
        is_similar = (abs(diagonal - previous_diagonal) <= _SMALL_CURVATURE_CHANGE * previous_diagonal).all()
        ratio = previous.ratio**2 if is_similar and self.settings.spec.l1_ratio else _NODE_RATIO
        self.first_node, self.last_node = previous, _Node(strength, hessians, ratio)

    def _evaluate_models(self, slots: Indices) -> int:
        """Run one pass, free the slots of the models that have converged, and return their number."""
        sets, indices, coef = self.set_indices[slots], self.strength_indices[slots], self.coef[slots]
        self.scores[slots] = scores = self._compute_scores(coef, self.held_out_folds[sets])
        violations, excess, _ = self.batch.measure_violations(
            slots, self.l1[slots], self.l2[slots], coef, scores
        )
        is_stalled = ~(excess < self.limits[slots])
        is_done = excess <= 1
        is_done |= is_stalled & self.had_single_fit[slots] & (violations <= self.settings.spec.model.tol)
        self.limits[slots], self.takes_step[slots] = (
            np.minimum(self.limits[slots] / 2, _VIOLATION_SLACK * excess),
            True,
        )
        self.solutions[sets, indices], self.violations[sets, indices] = coef, violations
        self.n_iter[sets, indices] += 1
        is_slow = ~is_done & (is_stalled | (self.n_iter[sets, indices] >= _MAX_SHARED_HESSIAN_PASSES))
        self.has_own_hessian[sets[is_slow]] = True

        candidates = np.flatnonzero(is_done | (violations < _MAX_ANCHOR_VIOLATION))
        strengths = self.strengths[indices]
        np.minimum.at(self.anchor_strengths, sets[candidates], strengths[candidates])
        anchors = candidates[strengths[candidates] == self.anchor_strengths[sets[candidates]]]
        self.anchor_coef[sets[anchors]], self.anchor_scores[sets[anchors]] = coef[anchors], scores[anchors]

        self.strength_indices[slots[is_done]] = _FREE
        for i in np.flatnonzero(is_stalled & ~is_done):
            if indices[i] < self.n_strengths:
                is_near = violations[i] < _MAX_ANCHOR_VIOLATION
                self._run_single_fit(slots[i], coef[i] if is_near else self.anchor_coef[sets[i]])
        return int(is_done.sum())

    def _run_single_fit(self, slot: int, start: Floats) -> None:
        index = int(self.strength_indices[slot])
        try:
            solution = self.settings.fit_single(
                self.sets[slot % len(self.sets)], self.strengths[index], start
            )
            if self.had_single_fit[slot]:
                violation = self.violations[slot % len(self.sets), index]
                raise_not_optimal(self.strengths[index], violation, self.settings.spec.model, solution)
            self.coef[slot] = reshift_solution(solution, self.settings.passes.shift)
        except NotConvergedError as error:
            self.stop_reason = describe_early_stop(self.settings.spec, self.strengths, index, error)
            self.n_strengths = index
            self.strength_indices[self.strength_indices >= index] = _FREE
        self.scores[slot] = 0
        self.limits[slot], self.takes_step[slot], self.had_single_fit[slot] = np.inf, False, True
