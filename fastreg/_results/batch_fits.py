"""The base of the results of `grouped` and `rolling`: all the parameters of a model for each group or window."""

import math
from typing import Any, ClassVar
lazy import pickle
lazy from os import PathLike

import numpy as np
lazy import pandas
lazy from numpy.typing import NDArray

from fastreg._results.batch_result import BatchResult, set_read_only
from fastreg._results.cached_property import cached_readonly, cached_readonly_no_warnings
from fastreg._utils.array_types import Floats
from fastreg._utils.unique_names import list_parameter_names
lazy from fastreg._design.group_labels import GroupKeyNames
lazy from fastreg._design.schema import Schema
lazy from fastreg._model.specification import ModelSpec
lazy from fastreg._results.batch_prediction import BatchPredictor
lazy from fastreg._serialization import pickle_state
lazy from fastreg._serialization.batch_codec import BatchKind, save_batch


class BatchFits(BatchResult):
    """Arrays with a row for each fit. With several targets, those that depend on y have a last axis for them.

    `names` excludes the intercept. Penalised fits have no `std_errors`, only least squares has `r2`, and
    `test_df` is given only where it does not follow from `df_resid`. `records` and `group_keys` are those of
    `BatchPredictor`. A pickle may lack the `schema`, and then cannot predict.
    """

    __slots__ = (
        "_column_names",
        "_deviance",
        "_df_resid",
        "_group_keys",
        "_params",
        "_r2",
        "_records",
        "_schema",
        "_spec",
        "_std_errors",
        "_target_names",
        "_test_df",
    )  # fmt: skip

    _KIND: ClassVar[BatchKind]

    def __init__(
        self,
        *,
        spec: ModelSpec,
        names: tuple[str, ...],
        target_names: tuple[str, ...],
        codes: NDArray[np.int8],
        n_obs: Floats,
        df_resid: Floats,
        estimates: Floats,
        deviance: Floats,
        std_errors: Floats | None = None,
        r2: Floats | None = None,
        test_df: Floats | None = None,
        schema: Schema | None = None,
        records: Floats | None = None,
        group_keys: GroupKeyNames | None = None,
    ) -> None:
        super().__init__(codes, n_obs)
        set_read_only(df_resid, estimates, deviance, std_errors, r2, test_df, records)
        self._spec = spec
        self._column_names = names
        self._target_names = target_names
        self._df_resid = df_resid
        self._params = estimates
        self._deviance = deviance
        self._std_errors = std_errors
        self._r2 = r2
        self._test_df = test_df
        self._schema = schema
        self._records = records
        self._group_keys = group_keys

    def _get_fields(self) -> dict[str, Any]:
        """The arguments of the constructor."""
        return {
            **super()._dump_state(),
            "spec": self._spec,
            "names": self._column_names,
            "target_names": self._target_names,
            "df_resid": self._df_resid,
            "estimates": self._params,
            "deviance": self._deviance,
            "std_errors": self._std_errors,
            "r2": self._r2,
            "test_df": self._test_df,
            "schema": self._schema,
            "records": self._records,
            "group_keys": self._group_keys,
        }

    def _dump_state(self) -> pickle_state.State:
        schema_state = None if self._schema is None else pickle_state.dump_schema(self._schema)
        try:
            pickle.dumps(schema_state)
        # The estimates stay picklable even if the formula calls a function that is not, such as a lambda.
        except pickle.PicklingError, AttributeError, TypeError:
            schema_state = None
        keys = self._group_keys and tuple(self._group_keys)
        spec_state = pickle_state.dump_spec(self._spec)
        return self._get_fields() | {"spec": spec_state, "schema": schema_state, "group_keys": keys}

    def _load_state(self, state: pickle_state.State) -> None:
        schema, keys = state.get("schema"), state.get("group_keys")
        restored: dict[str, Any] = {
            "spec": pickle_state.load_spec(state["spec"]),
            "schema": schema and pickle_state.load_schema(schema),
            "group_keys": keys and GroupKeyNames(*keys),
        }
        type(self).__init__(self, **state | restored)

    def _get_predictor(self, method_name: str = "predict") -> BatchPredictor:
        if self._schema is None or self._records is None:
            raise ValueError(
                f"{method_name} needs the model's columns, which the pickle of these fits lacked: fastreg 0.1 wrote "
                "it, or the formula calls a function that cannot be pickled. Fit them again"
            )
        return BatchPredictor(
            self._spec, self._schema, self._params, self._deviance, self._records, self._group_keys
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fits as a ZIP archive of arrays, atomically and exactly. `fastreg.load` reads it."""
        self._get_predictor("save")
        save_batch(self._KIND, self._get_fields(), path)

    def __repr__(self) -> str:
        return (
            f"<fastreg.{type(self).__name__}: {self._spec.family.name}, {len(self.names)} parameters, "
            f"{self._format_status_counts()}>"
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column of `params`."""
        return list_parameter_names(self._column_names, self._spec.intercept)

    @property
    def target_names(self) -> tuple[str, ...]:
        return self._target_names

    @property
    def params(self) -> Floats:
        """The estimates, intercept first: NaN where there is none, and infinite where separated."""
        return self._params

    @property
    def _estimates(self) -> Floats:
        return self._params

    @cached_readonly
    def intercept(self) -> Floats:
        """Each fit's intercept, or 0 if the model has none."""
        return self.params[:, 0] if self._spec.intercept else np.zeros(self.deviance.shape)

    @property
    def coef(self) -> Floats:
        """The estimates without the intercept."""
        return self.params[:, 1:] if self._spec.intercept else self.params

    @property
    def std_errors(self) -> Floats:
        if self._std_errors is None:
            raise ValueError(f"penalised fits have no standard errors: {self._spec.penalty.describe_bias()}")
        return self._std_errors

    @property
    def df_resid(self) -> Floats:
        """`n_obs` minus the rank, or NaN where there is no fit."""
        return self._df_resid

    @property
    def test_df(self) -> float | Floats:
        """The degrees of freedom of each fit's t tests, or infinity for z tests."""
        if self._test_df is not None:
            return self._test_df
        return self.df_resid if self._spec.estimates_dispersion else math.inf

    @property
    def deviance(self) -> Floats:
        """For least squares, the weighted sum of squared residuals."""
        return self._deviance

    def _make_least_squares_error(self, attribute_name: str) -> AttributeError:
        return AttributeError(
            f"{attribute_name} is defined only for least squares, not for family={self._spec.family.name!r} "
            f"with link={self._spec.family.link!r}; use deviance instead"
        )

    @property
    def r2(self) -> Floats:
        """R-squared: about the mean if the model has an intercept, and about zero otherwise."""
        if self._r2 is None:
            raise self._make_least_squares_error("r2")
        return self._r2

    @cached_readonly_no_warnings
    def sigma(self) -> Floats:
        """The residual standard error."""
        if self._r2 is None:
            raise self._make_least_squares_error("sigma")
        return np.sqrt(self.deviance.T / np.where(self.df_resid > 0, self.df_resid, np.nan)).T

    def conf_int(self, level: float = 0.95) -> Floats:
        """Wald intervals: the shape of `params`, with an axis for the two bounds after the parameter axis."""
        return self._compute_intervals(level, bounds_axis=2)

    def _build_frame(self, fit_index: pandas.Index) -> pandas.DataFrame:
        """`fit_index` has an entry for each fit, and gives the first levels of the index."""
        n_targets, n_params = len(self.target_names), len(self.names)
        by_term = {"estimate": self.params} | ({} if self._std_errors is None else self._get_test_columns())
        by_target = {"deviance": self.deviance} if self._r2 is None else {"r2": self.r2, "sigma": self.sigma}
        columns: dict[str, Any] = {
            name: np.moveaxis(values, 1, -1).flatten() for name, values in by_term.items()
        }
        columns |= {name: values.ravel().repeat(n_params) for name, values in by_target.items()}
        columns["n_obs"] = self.n_obs.repeat(n_targets * n_params)
        columns["status"] = self._build_status_column(self._status_codes.repeat(n_targets * n_params))
        is_multi = isinstance(fit_index, pandas.MultiIndex)
        levels = [pandas.RangeIndex(len(self)) if is_multi else fit_index]
        levels += [pandas.Index(self.target_names, name="target")] if self.params.ndim == 3 else []
        index = pandas.MultiIndex.from_product([*levels, pandas.Index(self.names, name="term")])
        if isinstance(fit_index, pandas.MultiIndex):
            index = pandas.MultiIndex(
                [*fit_index.levels, *index.levels[1:]],
                [*(codes[index.codes[0]] for codes in fit_index.codes), *index.codes[1:]],
                names=[*fit_index.names, *index.names[1:]],
            )
        return pandas.DataFrame(columns, index=index, copy=False)
