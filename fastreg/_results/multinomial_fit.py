"""`MultinomialFit`: a `Fit` with a set of coefficients for each class after the first."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
lazy import pandas
lazy from scipy.special import log_softmax

from fastreg._columns.categorical import make_object_array
from fastreg._design.auxiliary_columns import wrap_label_list
from fastreg._design.class_outcome import list_classes
from fastreg._linalg.blocked_products import multiply_in_blocks, multiply_symmetric
from fastreg._results.cached_property import cached_readonly, cached_readonly_no_warnings
from fastreg._results.class_prediction import (
    build_class_predictor,
    compute_limit_etas,
    compute_log_odds,
    compute_probabilities,
    evaluate_labelled_rows,
)
from fastreg._results.post_estimation_methods import Hypothesis
from fastreg._results.prediction import OUTPUT_LINEAR, FitPredictor, ResidualKind, UnseenPolicy
from fastreg._results.single_fit import Fit
from fastreg._streaming.stream_types import is_stream
from fastreg._utils.array_types import Floats
from fastreg._utils.public_module import set_public_module
lazy from fastreg._results.post_estimation import wald_tests
lazy from fastreg._results.post_estimation.stacked_classes import StackedClasses, qualify_names
lazy from fastreg._results.stream_prediction import evaluate_stream
lazy from fastreg._results.wald_result import HypothesisTest

# A robust variance below this fraction of the classical one, at the mean weight, is the meat's rounding error.
_MIN_VARIANCE_FRACTION = 1e-14


@set_public_module
class MultinomialFit(Fit):
    """The result of `glm` with ``family="multinomial"``.

    `params`, its errors and its tests have a last axis for ``classes[1:]``, each against ``classes[0]``. `cov`
    covers all of them, class by class, in the order of the rows of `to_frame`.

    >>> import fastreg as fr
    >>> fit = fr.glm([0, 0, 0, 0, 1, 1, 1, 1], list("aabcabbc"), family="multinomial")
    >>> fit.classes.tolist(), fit.params.shape
    (['a', 'b', 'c'], (2, 2))
    >>> fit.predict([0, 1]).round(6)
    array([[0.5 , 0.25, 0.25],
           [0.25, 0.5 , 0.25]])
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return (
            f"<fastreg.MultinomialFit: {len(self.classes)} classes, {self.n_obs:,} rows, "
            f"{self.params.size} parameters>"
        )

    @cached_readonly
    def classes(self) -> NDArray[Any]:
        """The labels of the outcome, sorted or in the order of its categories. The first is the reference."""
        factor = self._schema.class_factor
        assert factor is not None
        classes = list_classes(factor)
        is_plain = {type(label) for label in classes} in ({bool}, {int}, {float}, {str})
        # NumPy would round integers that no 64-bit type holds, and drop a trailing null character.
        if is_plain and (array := np.array(classes)).tolist() == list(classes):
            return array
        return make_object_array(classes)

    @cached_readonly
    def separated(self) -> tuple[str, ...]:
        """The infinite estimates, as ``"class:name"``."""
        return tuple(np.array(qualify_names(self), object)[np.isinf(self.params.T.ravel())])

    @cached_readonly
    def _reported_params(self) -> Floats:
        params, degeneracy = self._solution.params.copy(), self._solution.degeneracy
        if degeneracy is not None:
            params = np.where(degeneracy.limits != 0, degeneracy.limits, params)
            params[degeneracy.aliased] = np.nan
        return params[self._params_slice]

    @property
    def _non_finite_mask(self) -> NDArray[np.bool_]:
        return ~np.isfinite(self.params.T.ravel())

    @cached_readonly
    def _unshifted_inverse_factor(self) -> Floats:
        self._check_has_errors()
        solution = self._solution
        factor = solution.get_inverse_factor().reshape(*solution.params.shape, -1).copy()
        factor[0] = solution.intercept_factor_row
        factor = factor[self._params_slice].transpose(1, 0, 2).reshape(self.params.size, solution.params.size)
        factor[self._non_finite_mask] = np.nan
        return factor

    @cached_readonly_no_warnings
    def cov(self) -> Floats:
        """The covariance matrix of ``params.T.ravel()``."""
        factor, robust = self._unshifted_inverse_factor, self._solution.robust_covariance
        if robust is None:
            return multiply_symmetric(factor, factor) * (np.nan if self._has_undefined_errors else 1)
        return multiply_symmetric(multiply_in_blocks(factor, robust.meat[0]), factor)

    @cached_readonly_no_warnings
    def std_errors(self) -> Floats:
        self._check_has_errors()
        solution, robust = self._solution, self._solution.robust_covariance
        assert solution.unscaled_std_errors is not None
        errors = np.where(np.isfinite(self.params), solution.unscaled_std_errors[self._params_slice], np.nan)
        if robust is None:
            return errors * (np.nan if self._has_undefined_errors else 1)
        unit_rows = self._unshifted_inverse_factor / errors.T.reshape(-1, 1)
        ratios = (multiply_in_blocks(unit_rows, robust.meat[0]) * unit_rows).sum(axis=1)
        ratios[ratios < _MIN_VARIANCE_FRACTION * solution.total_weight / solution.n_obs] = 0
        return errors * np.sqrt(ratios).reshape(errors.T.shape).T

    @property
    def _has_zero_variance(self) -> NDArray[np.bool_]:
        return self.std_errors == 0

    @cached_readonly
    def _predictor(self) -> FitPredictor:
        return build_class_predictor(self._solution, self._spec, self._schema)

    def _compute_outputs(
        self, X: object, offset: object, unseen: UnseenPolicy, threads: int | None, absorb: object = None
    ) -> Floats:
        _check_unused_arguments(offset, absorb)
        if is_stream(None, X, False):
            return evaluate_stream(
                self, partial(self._compute_outputs, unseen=unseen, threads=threads), X, None
            )
        return self._predictor.predict(OUTPUT_LINEAR, X, None, unseen, threads)

    def predict(
        self,
        X: object,
        *,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
        threads: int | None = None,
    ) -> Floats:
        """The probability of each of `classes`, with a row for each row of `X`. See `Fit.predict`."""
        return compute_probabilities(
            self._compute_outputs(X, offset, unseen, threads, absorb), len(self.classes), threads
        )

    def predict_linear(
        self,
        X: object,
        *,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
        threads: int | None = None,
    ) -> Floats:
        """The log-odds of each of ``classes[1:]`` against the reference."""
        return compute_log_odds(self._compute_outputs(X, offset, unseen, threads, absorb), len(self.classes))

    def predict_class(
        self,
        X: object,
        *,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
        threads: int | None = None,
    ) -> NDArray[Any]:
        """The most probable label for each row of `X`; of several, the first in `classes`."""
        eta = compute_limit_etas(self._compute_outputs(X, offset, unseen, threads, absorb), len(self.classes))
        self._check_rows_are_complete(eta[:, -1])
        return self.classes[eta.argmax(axis=1)]

    def residuals(
        self,
        X: object,
        y: object = None,
        *,
        kind: ResidualKind = "response",
        weights: object = None,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
    ) -> Floats:
        """Each class's indicator minus its probability. The arguments are those of `Fit.residuals`.

        The ``"pearson"`` residuals also have a column for each class, and a row has one ``"deviance"`` residual,
        which is not negative.
        """
        _check_unused_arguments(offset, absorb)
        y, weights = self._resolve_residual_arguments(X, wrap_label_list(y), kind, weights)
        outputs, labels, row_weights = evaluate_labelled_rows(self._predictor, X, y, weights, unseen)
        is_observed = labels[:, None] == np.arange(len(self.classes))
        with np.errstate(all="ignore"):
            log_probabilities = log_softmax(compute_limit_etas(outputs, len(self.classes)), axis=1)
            log_probabilities[np.isnan(labels)] = np.nan
            if kind == "deviance":
                own = np.take_along_axis(log_probabilities, is_observed.argmax(axis=1)[:, None], axis=1)[:, 0]
                return np.where(row_weights == 0, 0, np.sqrt(np.abs(2 * row_weights * own)))
            residuals = np.where(is_observed, -np.expm1(log_probabilities), -np.exp(log_probabilities))
            if kind == "response":
                return residuals
            scaled = residuals * np.sqrt(row_weights)[:, None]
            return np.where(scaled == 0, 0, scaled * np.exp(-log_probabilities / 2))

    def test_hypothesis(self, hypothesis: Hypothesis, *, target: str | None = None) -> HypothesisTest:
        """See `Fit.test_hypothesis`. A coefficient is named ``"class:name"``, as in ``"bus:x = car:x"``.

        A name without a class stands for all classes, and the columns of R are those of `cov`.
        """
        if target is not None:
            raise ValueError(
                f"a multinomial fit takes no target={target!r}; name coefficients as 'class:name'"
            )
        return wald_tests.test_hypothesis(StackedClasses(self), hypothesis, None)

    def test_terms(self, terms: Sequence[str] | None = None) -> pandas.DataFrame:
        """See `Fit.test_terms`. Each test covers the term's coefficients in all classes."""
        return wald_tests.test_terms(StackedClasses(self), terms)

    def estimate_contrast(
        self, contrast: Hypothesis, *, level: float = 0.95, exponentiate: bool = False
    ) -> pandas.DataFrame:
        """See `Fit.estimate_contrast`. ``"bus:x - car:x"`` is the effect of x on the log-odds of bus against car."""
        return wald_tests.estimate_contrast(StackedClasses(self), contrast, level, exponentiate)

    def predict_interval(self, *arguments: object, **options: object) -> NoReturn:
        """Raise ValueError."""
        _raise_unavailable("predict_interval", "estimate_contrast gives intervals for log-odds")

    def compute_influence(self, *arguments: object, **options: object) -> NoReturn:
        """Raise ValueError."""
        _raise_unavailable("compute_influence", "residuals(kind='deviance') shows the rows that fit worst")

    def compute_profile_intervals(self, *arguments: object, **options: object) -> NoReturn:
        """Raise ValueError."""
        _raise_unavailable("compute_profile_intervals", "conf_int gives Wald intervals")

    def compute_vif(self) -> NoReturn:
        """Raise ValueError."""
        _raise_unavailable("compute_vif", "a fit by ols gives that of the same columns")


def _raise_unavailable(call_name: str, advice: str) -> NoReturn:
    raise ValueError(
        f"{call_name} needs one linear predictor, but family='multinomial' has several; {advice}"
    )


def _check_unused_arguments(offset: object, absorb: object) -> None:
    if not (offset is absorb is None):
        raise ValueError(f"family='multinomial' takes no {'absorb' if offset is None else 'offset'}")
