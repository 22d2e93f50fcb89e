"""Cluster-robust covariances, by one key or by several (Cameron, Gelbach and Miller, 2011)."""

from itertools import combinations

from fastreg._engine.pass_request import PassSpec
from fastreg._engine.reductions import ReductionKind
from fastreg._inference.meat import CovarianceEstimator, Meat, UndefinedCovarianceError
from fastreg._model.solution import Solution
from fastreg._solvers.problem_interface import Problem
lazy from fastreg._design.key_columns import KeyColumn, combine_keys
lazy from fastreg._engine.cluster_scores import add_double_double_matrices
lazy from fastreg._inference.keyed_scores import KeyedScores, open_keyed_scores
lazy from fastreg._inference.window_gram import sum_window_products

# With fewer clusters, the compiled pass is as fast as one that exploits sorted rows.
_MIN_KEYED_CLUSTERS = 4096
# The meat has a term for each subset of the keys.
_MAX_KEYS = 8


class ClusterEstimator(CovarianceEstimator):
    """The meat is the Gram matrix of the scores summed within each cluster of the problem's source."""

    kind = ReductionKind.CLUSTER_SCORES

    def __init__(self, problem: Problem, solution: Solution) -> None:
        super().__init__(problem, solution)
        self.n_clusters = _check_cluster_count(problem.n_clusters, "`clusters`", solution)
        self.cluster_counts = tuple([(key.name, self.n_clusters) for key in problem.keys.clusters])

    def sum_meat(self, pass_spec: PassSpec) -> Meat:
        scores = self.problem.source.compute_sums(pass_spec).output
        return Meat(sum_window_products(scores, 1, self.problem.context))


class MultiwayClusterEstimator(CovarianceEstimator):
    """Rows are dependent if they share a level of any key, so the meat follows by inclusion and exclusion."""

    kind = ReductionKind.CLUSTER_SCORES
    is_compiled = False

    def __init__(self, problem: Problem, solution: Solution) -> None:
        super().__init__(problem, solution)
        self.scores = open_keyed_scores(problem)
        keys = self.scores.keys.clusters
        if len(keys) > _MAX_KEYS:
            raise ValueError(f"clusters has {len(keys)} keys, and the limit is {_MAX_KEYS}")
        for key in keys:
            _check_cluster_count(key.n_levels, "`clusters`" if len(keys) == 1 else repr(key.name), solution)
        self.cluster_counts = tuple((key.name, key.n_levels) for key in keys)
        self.n_clusters = min(key.n_levels for key in keys)
        self.df_resid += problem.count_nested_parameters()
        keys = _remove_nested_keys(keys, self.scores)
        self.terms = [
            ((-1) ** (size + 1), combine_keys(subset, self.scores.kept_mask))
            for size in range(1, len(keys) + 1)
            for subset in combinations(keys, size)
        ]

    def sum_meat(self, pass_spec: PassSpec) -> Meat:
        total = magnitude = self.scores.sum_products(pass_spec, self.terms[0][1])
        for sign, key in self.terms[1:]:
            products = self.scores.sum_products(pass_spec, key)
            total = add_double_double_matrices(total, sign * products)
            magnitude = add_double_double_matrices(magnitude, products)
        return Meat(total, magnitude if len(self.terms) > 1 else None)


def create_cluster_estimator(problem: Problem, solution: Solution) -> CovarianceEstimator:
    keys = problem.keys
    has_many_clusters = problem.n_clusters >= _MIN_KEYED_CLUSTERS and not problem.has_cell_keys
    if len(keys.clusters) > 1 or problem.absorbed_rank or has_many_clusters:
        return MultiwayClusterEstimator(problem, solution)
    return ClusterEstimator(problem, solution)


def _check_cluster_count(n_clusters: int, description: str, solution: Solution) -> int:
    if n_clusters < 2:
        raise UndefinedCovarianceError(
            f"cluster-robust errors need at least 2 clusters, but {description} has {n_clusters}", solution
        )
    return n_clusters


def _remove_nested_keys(keys: tuple[KeyColumn, ...], scores: KeyedScores) -> tuple[KeyColumn, ...]:
    """The terms of a key that is nested in another cancel exactly."""
    for key in keys:
        others = tuple(other for other in keys if other is not key)
        if any(key.is_nested_in(other, scores.kept_mask) for other in others):
            keys = others
    return keys
