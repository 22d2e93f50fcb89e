"""`Fit`: the statistics of one model, with its methods for prediction, display and storage."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal
lazy from os import PathLike

import numpy as np
lazy import pandas
lazy from numpy.typing import NDArray

from fastreg._inference import distributions
from fastreg._results.cached_property import cached_readonly
from fastreg._results.fit_statistics import FitStatistics
from fastreg._results.post_estimation_methods import PostEstimationMethods
from fastreg._results.prediction import (
    OUTPUT_LINEAR,
    OUTPUT_MEAN,
    RESIDUAL_OUTPUTS,
    FitPredictor,
    ResidualKind,
    UnseenPolicy,
)
from fastreg._utils.array_types import Floats
from fastreg._utils.public_module import set_public_module
lazy from fastreg._engine.table import Table
lazy from fastreg._inference.covariance_factor import factor_covariance
lazy from fastreg._results.absorbed_prediction import AbsorbedPredictor
lazy from fastreg._results.axis_names import list_axis_names
lazy from fastreg._results.coefficient_frame import build_estimate_columns, build_term_frame
lazy from fastreg._results.fixed_effect_series import build_effect_series
lazy from fastreg._results.stored_arguments import has_precision_weights, resolve_outcome, resolve_weights
lazy from fastreg._results.stream_prediction import evaluate_stream
lazy from fastreg._results.summary import Summary, build_summary
lazy from fastreg._serialization import pickle_state
lazy from fastreg._serialization.fit_codec import save_fit
lazy from fastreg._streaming.stream_types import is_stream
lazy from fastreg._utils.validation import check_choice

type IntervalKind = Literal["prediction", "confidence"]

# An inverse link has a pole at eta = 0. A bound that crosses it is clipped to this magnitude,
# which then maps to infinity.
_MIN_ABS_ETA = 1e-308


def _is_lazy(X: object) -> bool:
    return type(X) is not dict and type(X) is not np.ndarray and is_stream(None, X, False)


@set_public_module
class Fit(PostEstimationMethods):
    """The result of `ols`, `glm`, `logistic` or `gradient_descent`. It is immutable and stores no rows.

    >>> import fastreg as fr
    >>> fit = fr.ols([1, 2, 3, 4], [3.1, 4.9, 7.1, 8.9])
    >>> fit.names, fit.params.round(2), fit.predict([5]).round(2)
    (('Intercept', 'x0'), array([1.1 , 1.96]), array([10.9]))
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle_state.reduce_object(self)

    def _dump_state(self) -> pickle_state.State:
        return {
            "solution": pickle_state.dump_solution(self._solution),
            "spec": pickle_state.dump_spec(self._spec),
            "schema": pickle_state.dump_schema(self._schema),
        }

    def _load_state(self, state: pickle_state.State) -> None:
        solution, spec = pickle_state.load_solution(state["solution"]), pickle_state.load_spec(state["spec"])
        FitStatistics.__init__(self, solution, spec, pickle_state.load_schema(state["schema"]))

    def __repr__(self) -> str:
        return (
            f"<fastreg.Fit: {self.family} by {self.method}, {self.n_obs:,} rows, "
            f"{len(self.params)} parameters>"
        )

    @cached_readonly
    def _predictor(self) -> FitPredictor:
        predictor_class = AbsorbedPredictor if self._absorbed_factors else FitPredictor
        return predictor_class(self._solution, self._spec, self._schema)

    def _select_predictor(self, absorb: object) -> FitPredictor:
        if absorb is None:
            return self._predictor
        if not isinstance(self._predictor, AbsorbedPredictor):
            raise ValueError("absorb is given, but this fit has no absorbed effects")
        return self._predictor.bind_absorb(absorb)

    def _predict_output(
        self, output_kind: int, absorb: object, unseen: UnseenPolicy, threads: int | None, X: object,
        offset: object = None,
    ) -> Floats:  # fmt: skip
        if _is_lazy(X):
            method = partial(self._predict_output, output_kind, absorb, unseen, threads)
            return evaluate_stream(self, method, X, offset)
        return self._select_predictor(absorb).predict(output_kind, X, offset, unseen, threads)

    def predict(
        self,
        X: object,
        *,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
        threads: int | None = None,
    ) -> Floats:
        """The mean for each row of `X`; for the binomial family, a probability.

        Parameters
        ----------
        X
            Rows in any form that fitting accepts, streams too, or a dict for one row. Columns are matched by name.
        offset
            Required if the fit was made with one, unless it was named: the default is that column of `X`.
        absorb
            The labels of the absorbed factors, in any form that fitting accepts. The default is their columns of `X`.
        unseen : {"raise", "zero"}
            The handling of a level absent from the training data, or of a row that violates the linear
            dependency of an aliased column: raise ValueError, or give that level or column no effect.
        """
        return self._predict_output(OUTPUT_MEAN, absorb, unseen, threads, X, offset)

    def predict_linear(
        self,
        X: object,
        *,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
        threads: int | None = None,
    ) -> Floats:
        """The linear predictor, offset included. The arguments are those of `predict`."""
        return self._predict_output(OUTPUT_LINEAR, absorb, unseen, threads, X, offset)

    def predict_class(
        self,
        X: object,
        *,
        offset: object = None,
        absorb: object = None,
        unseen: UnseenPolicy = "raise",
        threads: int | None = None,
    ) -> NDArray[np.bool_]:
        """Whether each probability exceeds 0.5. The arguments are those of `predict`."""
        if self.family != "binomial":
            raise ValueError(
                f"predict_class requires family='binomial' or 'multinomial', but this fit has family={self.family!r}"
            )
        probabilities = self.predict(X, offset=offset, absorb=absorb, unseen=unseen, threads=threads)
        self._check_rows_are_complete(probabilities)
        return probabilities > 0.5

    def _check_rows_are_complete(self, predictions: Floats) -> None:
        if self._spec.drops_missing and (is_missing := np.isnan(predictions)).any():
            raise ValueError(
                f"row {is_missing.argmax()} has a missing value, so it has no class; predict gives NaN"
            )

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
        """`y` minus its fitted mean (``"response"``), or the ``"pearson"`` or ``"deviance"`` residuals.

        Parameters
        ----------
        y
            The outcome's values, or its name in `X`. If the formula computes its outcome, as in
            ``log(price) ~ area``, a name such as "price" is transformed likewise, and values must already be.
            The default is the outcome that the fit's formula or `y` named.
        weights
            Required for Pearson and deviance residuals if the fit was made with precision weights, unless
            they were named: the default is that column of `X`.
        """
        y, weights = self._resolve_residual_arguments(X, y, kind, weights)
        predictor = self._select_predictor(absorb)
        table = predictor.encode_table(X, y, weights, offset, unseen)
        if kind == "response" and weights is not None:
            # `weights` is now validated. Encode without it, since a row of weight 0 still has a residual.
            table = predictor.encode_table(X, y, None, offset, unseen)
        if table.n_targets != len(predictor.coefficients):
            raise ValueError(
                f"y has {table.n_targets} columns, but the fit has {len(predictor.coefficients)}"
            )
        return predictor.compute_output(RESIDUAL_OUTPUTS[kind], table, unseen)

    def _resolve_residual_arguments(
        self, X: object, y: object, kind: ResidualKind, weights: object
    ) -> tuple[object, object]:
        check_choice(kind, "kind", RESIDUAL_OUTPUTS)
        y = resolve_outcome(self, X, y)
        if kind != "response" and has_precision_weights(self):
            weights = resolve_weights(self, weights, f"kind={kind!r}")
        return y, weights

    def predict_interval(
        self,
        X: object,
        *,
        level: float = 0.95,
        kind: IntervalKind | None = None,
        offset: object = None,
        unseen: UnseenPolicy = "raise",
    ) -> Floats:
        """Lower and upper bounds for each row of `X`.

        Parameters
        ----------
        kind : {"prediction", "confidence"}
            The interval for a new outcome of weight 1, or for its mean. Least squares defaults to
            "prediction". A GLM has only "confidence", which is computed for the linear predictor and mapped
            through the inverse link.
        """
        self._check_has_errors()
        if self._absorbed_factors:
            raise ValueError(
                "predict_interval needs the covariance of the effects, which absorbed ones lack; "
                "write the factors as C(name) in the formula instead"
            )
        if _is_lazy(X):
            method = partial(self.predict_interval, level=level, kind=kind, unseen=unseen)
            return evaluate_stream(self, method, X, offset)
        is_linear = self._spec.family.is_linear
        if kind is None:
            kind = "prediction" if is_linear else "confidence"
        check_choice(kind, "kind", ("prediction", "confidence"))
        if kind == "prediction" and not is_linear:
            raise ValueError(
                "a GLM has no prediction interval; pass kind='confidence' for an interval for the mean"
            )
        critical_value, predictor = distributions.compute_critical_value(level, self.test_df), self._predictor
        table = predictor.encode_table(X, None, None, offset, unseen)
        eta = predictor.compute_output(OUTPUT_LINEAR, table, unseen)
        half_widths = self._compute_eta_std_errors(table, kind == "prediction").reshape(eta.shape)
        half_widths *= np.nan if self._has_undefined_errors else critical_value
        if self.separated:
            half_widths[np.isinf(eta)] = np.nan
        bounds = np.empty((len(eta), 2, *eta.shape[1:]))
        np.subtract(eta, half_widths, out=bounds[:, 0])
        np.add(eta, half_widths, out=bounds[:, 1])
        if self.link == "identity":
            return bounds
        if self.link.startswith("inverse"):
            # The mean decreases in eta, so the bounds swap, and it is unbounded once eta reaches 0.
            bounds = np.where(
                eta[:, None] > 0, np.maximum(bounds, _MIN_ABS_ETA), np.minimum(bounds, -_MIN_ABS_ETA)
            )[:, ::-1]
            means = predictor.compute_mean(bounds)
            return np.where(np.abs(bounds) == _MIN_ABS_ETA, np.copysign(np.inf, bounds), means)
        return predictor.compute_mean(bounds)

    def _compute_eta_std_errors(self, table: Table, adds_dispersion: bool) -> Floats:
        """The standard error of each row's eta, or with `adds_dispersion` that of a new outcome."""
        factors, scales = self._covariance_factors
        variances = [self._predictor.compute_unscaled_variances(table, factor) for factor in factors]
        errors = variances[0][:, None] if len(variances) == 1 else np.column_stack(variances)
        if adds_dispersion:
            errors = errors + (np.sqrt(self.dispersion) / scales) ** 2
        return np.sqrt(errors, out=errors) * scales

    @cached_readonly
    def _covariance_factors(self) -> tuple[Floats, Floats]:
        return factor_covariance(self._solution, self.dispersion)

    def get_fixed_effects(self) -> dict[str, pandas.Series]:
        """The effects of each absorbed factor, as a pandas Series by level; with several targets, a DataFrame.

        The first factor includes the intercept, and the first level of each other factor has the effect 0: with
        two factors, the first in each connected component. Levels whose rows were all removed are absent.

        >>> import fastreg as fr
        >>> fit = fr.ols([1, 2, 3, 5], [3, 5, 16, 20], absorb={"unit": ["a", "a", "b", "b"]})
        >>> fit.params.round(6), fit.get_fixed_effects()["unit"].round(6).to_dict()
        (array([2.]), {'a': 1.0, 'b': 10.0})
        """
        if not self._absorbed_factors:
            raise ValueError("this fit has no absorbed effects; name them after a bar, as in 'y ~ x | unit'")
        return build_effect_series(self._solution, self.target_names)

    def summary(self, terms: Sequence[str] | None = None) -> Summary:
        """The table of estimates. It prints as text, and a notebook shows it as HTML.

        `terms` names the coefficients or terms to show, by default all.
        """
        return build_summary(self, terms)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as JSON, atomically and without loss of precision. `fastreg.load` reads it."""
        save_fit(self._solution, self._spec, self._schema, path)

    def to_frame(self, level: float = 0.95, exponentiate: bool = False) -> pandas.DataFrame:
        """The table of estimates as a pandas DataFrame, with confidence intervals at `level`.

        `exponentiate` gives odds or rate ratios and their intervals. The errors and tests stay on the linear scale.
        """
        columns = build_estimate_columns(self, self.has_errors, level, exponentiate)
        return build_term_frame(columns, self.names, list_axis_names(self._schema))
