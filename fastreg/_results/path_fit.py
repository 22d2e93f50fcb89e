"""`PathFit`: the fits of one model at a sequence of penalty strengths, and their cross-validation."""

from dataclasses import replace
from operator import index as to_index
from typing import Any, Literal, SupportsIndex
lazy from os import PathLike

import numpy as np
lazy import pandas
lazy from numpy.typing import NDArray

from fastreg._model.path_solution import PathSolution, PathSpec
from fastreg._results.cached_property import cached_readonly, cached_readonly_no_warnings
from fastreg._results.single_fit import Fit
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency
from fastreg._utils.public_module import set_public_module
from fastreg._utils.unique_names import list_parameter_names
lazy from fastreg._design.schema import Schema
lazy from fastreg._serialization import path_codec, pickle_state
lazy from fastreg._solvers.elastic_net.column_penalty import resolve_penalty


@set_public_module
class PathFit:
    """The result of `fit_path`. It is immutable and stores no rows. The first axis of each array is the strength.

    >>> import fastreg as fr
    >>> path = fr.fit_path([[1, 0], [2, 1], [3, 0], [4, 1]], [1.0, 2.5, 3.0, 4.5], penalties=[6, 3, 0.3])
    >>> path.nonzero_counts, path.get_fit(1).params.round(2)
    (array([0, 1, 2]), array([1.68, 0.43, 0.  ]))
    """

    __slots__ = ("_cache", "_schema", "_solution", "_spec")

    def __init__(self, solution: PathSolution, spec: PathSpec, schema: Schema) -> None:
        self._solution, self._spec, self._schema = solution, spec, schema
        self._cache: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle_state.reduce_object(self)

    def _dump_state(self) -> pickle_state.State:
        return path_codec.dump_path(self._solution, self._spec, self._schema)

    def _load_state(self, state: pickle_state.State) -> None:
        PathFit.__init__(self, *path_codec.load_path(state))

    def __len__(self) -> int:
        return len(self._solution.strengths)

    def __repr__(self) -> str:
        folds = f", {self.n_folds} folds" if self.n_folds else ""
        return (
            f"<fastreg.PathFit: {self.family} with l1_ratio={self.l1_ratio:g}, {len(self)} penalties, "
            f"{len(self.names):,} parameters{folds}>"
        )

    @property
    def family(self) -> str:
        return self._spec.model.family.name

    @property
    def l1_ratio(self) -> float:
        return self._spec.l1_ratio

    @cached_readonly
    def penalties(self) -> Floats:
        """The strengths, in decreasing order: ``l1 + l2``."""
        return self._solution.strengths

    @cached_readonly
    def names(self) -> tuple[str, ...]:
        """The name of each column of `params`."""
        return list_parameter_names(self._schema.names, self._spec.model.intercept)

    @cached_readonly
    def params(self) -> Floats:
        """The intercept, if there is one, and the coefficients, in the units of the columns."""
        return self._solution.compute_params()[:, int(not self._spec.model.intercept) :]

    @cached_readonly
    def coef(self) -> Floats:
        """`params` without the intercept."""
        return self._solution.coef[:, 1:]

    @cached_readonly
    def nonzero_counts(self) -> NDArray[np.intp]:
        """The number of coefficients that are not 0, without the intercept."""
        counts: NDArray[np.intp] = np.count_nonzero(self.coef, axis=1)
        return counts

    @cached_readonly
    def deviances(self) -> Floats:
        """The deviance of all rows, without the penalty."""
        return self._solution.deviances

    @cached_readonly
    def kkt_violations(self) -> Floats:
        """The largest violation of a KKT condition over `l1` or, for pure ridge, over the largest ``l2 * coef``."""
        return self._solution.kkt_violations

    @property
    def stop_reason(self) -> str | None:
        """Why the path has fewer strengths than `penalties` asked for, or None if it is complete."""
        return self._solution.stop_reason

    @property
    def n_folds(self) -> int:
        """The number of folds that have rows, or 0 without `cv`."""
        return len(self._solution.fold_weights)

    @cached_readonly
    def cv_fold_means(self) -> Floats:
        """The held-out deviance per unit of weight, with a column for each fold."""
        if not self.n_folds:
            raise ValueError("this path was fitted with cv=None; pass cv=10, or a fold label for each row")
        return self._solution.fold_deviances / self._solution.fold_weights

    @cached_readonly
    def cv_mean(self) -> Floats:
        """The held-out deviance per unit of weight. It is infinite if a held-out mean is outside its range."""
        means: Floats = np.average(self.cv_fold_means, axis=1, weights=self._solution.fold_weights)
        return means

    @cached_readonly_no_warnings
    def cv_std_error(self) -> Floats:
        """The root of the weighted variance of the folds' means over ``n_folds - 1``, as in glmnet."""
        squares = (self.cv_fold_means - self.cv_mean[:, None]) ** 2
        variances: Floats = np.average(squares, axis=1, weights=self._solution.fold_weights)
        return np.sqrt(variances / (self.n_folds - 1))

    @cached_readonly
    def best_index(self) -> int:
        """The index of the lowest `cv_mean`; of equal ones, that with the strongest penalty."""
        if not (is_finite := np.isfinite(self.cv_mean)).any():
            raise ValueError(
                f"at every strength, the mean of some held-out row is outside the range of family={self.family!r}; "
                "use the family's default link"
            )
        return int(np.where(is_finite, self.cv_mean, np.inf).argmin())

    @cached_readonly
    def one_se_index(self) -> int:
        """The index of the strongest penalty whose `cv_mean` is within one standard error of the lowest."""
        return int(
            (self.cv_mean <= self.cv_mean[self.best_index] + self.cv_std_error[self.best_index]).argmax()
        )

    def get_fit(self, index: SupportsIndex | Literal["best", "one_se"]) -> Fit:
        """The fit to all rows at a position of `penalties`, or at `best_index` or `one_se_index`."""
        if isinstance(index, str):
            if index not in ("best", "one_se"):
                raise ValueError(f"index must be an integer, 'best' or 'one_se', not {index!r}")
            index = self.best_index if index == "best" else self.one_se_index
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise TypeError(f"index must be an integer, 'best' or 'one_se', not {index!r}")
        if not -len(self) <= (k := to_index(index)) < len(self):
            raise IndexError(f"index={k} is out of range for a path of {len(self)} penalties")
        path, model = self._solution, self._spec.get_model_at(self.penalties[k])
        deviance, coef, columns = (
            float(path.deviances[k]),
            self.coef[k],
            resolve_penalty(model.penalty, self._schema),
        )
        is_free = (coef != 0) & (columns.lower[1:] < coef) & (coef < columns.upper[1:])
        solution = replace(
            path.null_solution,
            params=path._replace(coef=path.coef[k][None]).compute_params()[0],
            centered_intercept=float(path.coef[k, 0]),
            deviance=deviance,
            explained_deviance=path.null_solution.null_deviance - deviance,
            pearson_chi2=None if path.pearson_chi2 is None else float(path.pearson_chi2[k]),
            rank=int(is_free.sum()) + model.intercept,
            n_iter=int(path.n_iter[k]),
        )
        return Fit(solution, model, self._schema)

    def to_frame(self) -> pandas.DataFrame:
        """A row for each strength: the path's statistics, then a column for each of `names`."""
        library = import_optional_dependency("pandas", "to_frame")
        statistics = {
            "penalty": self.penalties,
            "nonzero_count": self.nonzero_counts,
            "deviance": self.deviances,
            "kkt_violation": self.kkt_violations,
        }
        if self.n_folds:
            statistics |= {"cv_mean": self.cv_mean, "cv_std_error": self.cv_std_error}
        frames = [library.DataFrame(statistics), library.DataFrame(self.params, columns=list(self.names))]
        frame: pandas.DataFrame = library.concat(frames, axis=1)
        return frame

    def save(self, path: str | PathLike[str]) -> None:
        """Write the path to a file, atomically. `fastreg.load` restores it, and executes no code."""
        path_codec.save_path(self._solution, self._spec, self._schema, path)
