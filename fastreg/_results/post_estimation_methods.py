"""The methods of a fit that test hypotheses and compute effects and diagnostics. `post_estimation` has their logic."""

from collections.abc import Sequence

lazy import pandas
lazy from numpy.typing import ArrayLike

from fastreg._results.fit_statistics import FitStatistics
from fastreg._utils.array_types import Floats
lazy from fastreg._columns.data_arguments import DataArguments
lazy from fastreg._results.post_estimation.marginal_effects import compute_marginal_effects
lazy from fastreg._results.post_estimation.profile_likelihood import compute_profile_intervals
lazy from fastreg._results.post_estimation.row_diagnostics import build_design_matrix, compute_influence
lazy from fastreg._results.post_estimation.variance_inflation import compute_vif
lazy from fastreg._results.post_estimation.wald_tests import (
    estimate_contrast,
    test_hypothesis,
    test_overidentification,
    test_terms,
)
lazy from fastreg._results.prediction import FitPredictor, UnseenPolicy
lazy from fastreg._results.wald_result import HypothesisTest

type Hypothesis = str | Sequence[str] | ArrayLike | tuple[ArrayLike, ArrayLike]


class PostEstimationMethods(FitStatistics):
    """Tests use the fit's own covariance: F on `test_df`, or chi-square where that is infinite."""

    __slots__ = ()

    @property
    def _predictor(self) -> FitPredictor:
        raise NotImplementedError

    def test_hypothesis(self, hypothesis: Hypothesis, *, target: str | None = None) -> HypothesisTest:
        """The joint Wald test of linear equations in the coefficients, as R's ``car::linearHypothesis``.

        Parameters
        ----------
        hypothesis
            Text such as ``"a = b, c + 2 * d = 1"``, which is parsed and never run; a list of such equations, or
            of names of coefficients or terms that are all 0; or ``(R, q)`` for ``R @ params = q``.
        target
            The outcome to test, if the fit has several.

        Raises
        ------
        ValueError
            If the hypothesis involves an aliased or separated estimate, or if its equations are redundant.

        Examples
        --------
        >>> import fastreg as fr
        >>> fit = fr.ols([[1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [2.9, 8.1, 7.1, 11.9, 11.0])
        >>> fit.test_hypothesis("x0 = x1")
        Wald test: F(1, 2) = 53.5714, p = 0.0182
        """
        return test_hypothesis(self, hypothesis, target)

    def test_terms(self, terms: Sequence[str] | None = None) -> pandas.DataFrame:
        """The `statistic`, `df` and `p_value` of each of `terms`, by default all, as R's ``car::Anova``.

        These are type II Wald tests: each term is tested after all others, except the interactions that contain it.

        Examples
        --------
        >>> import fastreg as fr
        >>> data = {"group": list("aabbcc"), "y": [1, 2, 4, 5, 7, 8]}
        >>> fr.ols("y ~ group", data=data).test_terms().round(3).to_dict("index")
        {'group': {'statistic': 36.0, 'df': 2, 'p_value': 0.008}}
        """
        return test_terms(self, terms)

    def test_overidentification(self, *, target: str | None = None) -> HypothesisTest:
        """The chi-square test that the instruments agree: Sargan's, or with robust errors Hansen's J.

        It needs more instruments than endogenous columns. `target` is the outcome, if the fit has several.

        Examples
        --------
        >>> import fastreg as fr
        >>> data = {"y": [1, 3, 2, 6, 5], "d": [1, 2, 2, 4, 5], "a": [0, 1, 0, 1, 1], "b": [0, 0, 1, 1, 2]}
        >>> fr.ols("y ~ 1 | d ~ a + b", data=data).test_overidentification().df
        1
        """
        return test_overidentification(self, target)

    def estimate_contrast(
        self, contrast: Hypothesis, *, level: float = 0.95, exponentiate: bool = False
    ) -> pandas.DataFrame:
        """A linear combination of the coefficients, such as ``"a + 2 * b"``, with the columns of `to_frame`.

        `contrast` takes the forms of `test_hypothesis`, and gives a row for each equation: its left side minus its
        right side. The p-values and intervals are not adjusted for their number.

        Examples
        --------
        >>> import fastreg as fr
        >>> fit = fr.ols([[1, 0], [2, 1], [3, 0], [4, 1], [5, 0]], [2.9, 8.1, 7.1, 11.9, 11.0])
        >>> fit.estimate_contrast("x0 + 2 * x1").estimate.round(6).to_dict()
        {'x0 + 2 * x1': 8.0}
        """
        return estimate_contrast(self, contrast, level, exponentiate)

    def compute_marginal_effects(
        self, data: object, y: object = None, *, variables: Sequence[str] | None = None, level: float = 0.95,
        weights: object = None, offset: object = None, threads: int | None = None,
    ) -> pandas.DataFrame:  # fmt: skip
        """Each variable's effect on the mean, averaged over `data`, as R's ``marginaleffects::avg_slopes``.

        The effect of a number is the derivative through every transform and interaction. That of a category is
        the change from its reference level, in rows such as ``city[T.Oslo]``, and that of a boolean or a column of
        zeros and ones the change from 0 to 1. The columns are those of `to_frame`, by the delta method.

        Parameters
        ----------
        data
            A table, a matrix or a stream, which is read once. It need not be the rows of the fit.
        y
            Not needed. With missing="drop", rows whose outcome is missing are excluded, as in the fit.
        variables
            The names of the variables, by default all.
        weights, offset
            By default those that the fit named. The average is weighted.

        Examples
        --------
        >>> import fastreg as fr
        >>> data = {"x": [0, 1, 2, 3, 4], "y": [0.1, 0.9, 4.0, 9.1, 15.9]}
        >>> fr.ols("y ~ x + I(x ** 2)", data=data).compute_marginal_effects(data).estimate.round(2).to_dict()
        {'x': 3.98}
        """
        return compute_marginal_effects(
            self, DataArguments(data, y, None, weights, offset), variables, level, threads
        )

    def compute_influence(
        self, data: object, y: object = None, *, weights: object = None, offset: object = None,
        target: str | None = None, threads: int | None = None,
    ) -> pandas.DataFrame:  # fmt: skip
        """The `leverage`, `studentized_residual` and `cooks_distance` of each row, as in R.

        Parameters
        ----------
        data
            The rows of the fit in memory, or some of them. A row that the fit excluded has NaN.
        y, weights, offset
            By default those that the fit named.
        target
            The outcome, if the fit has several.

        Examples
        --------
        >>> import fastreg as fr
        >>> x, y = [1, 2, 3, 4, 5], [1.2, 1.9, 3.2, 3.9, 7.0]
        >>> fr.ols(x, y).compute_influence(x, y).leverage.round(6).tolist()
        [0.6, 0.3, 0.2, 0.3, 0.6]
        """
        return compute_influence(
            self, self._predictor, DataArguments(data, y, None, weights, offset), target, threads
        )

    def compute_profile_intervals(
        self, data: object, y: object = None, *, level: float = 0.95, exponentiate: bool = False,
        weights: object = None, offset: object = None, threads: int | None = None,
    ) -> Floats:  # fmt: skip
        """Profile-likelihood intervals, shaped as `conf_int`, as R's ``confint``.

        For least squares they equal `conf_int`. With ``firth=True`` they profile the penalised likelihood.

        Parameters
        ----------
        data
            The rows of the fit: a table, a matrix or a stream, which is read several times.
        exponentiate
            Give the bounds of the odds or rate ratios.
        y, weights, offset
            By default those that the fit named.

        Examples
        --------
        >>> import fastreg as fr
        >>> x, y = [0, 0, 1, 1], [1, 3, 7, 9]
        >>> fr.glm(x, y, family="poisson").compute_profile_intervals(x, y).round(2)
        array([[-0.48,  1.54],
               [ 0.38,  2.64]])
        """
        return compute_profile_intervals(
            self, DataArguments(data, y, None, weights, offset), level, exponentiate, threads
        )

    def compute_vif(self) -> pandas.Series:
        """The variance inflation factor of each slope, as R's ``car::vif``. It is NaN where aliased or separated.

        It uses the classical covariance. Without an intercept, the columns are not centred.

        Examples
        --------
        >>> import fastreg as fr
        >>> fr.ols([[1, 1], [2, 3], [3, 2], [4, 4]], [1, 2, 4, 4]).compute_vif().round(3).to_dict()
        {'x0': 2.778, 'x1': 2.778}
        """
        return compute_vif(self)

    def build_design_matrix(self, data: object, *, unseen: UnseenPolicy = "raise") -> Floats:
        """The model's columns for the rows of `data`, one for each of `names`, as R's ``model.matrix``.

        With missing="drop", an incomplete row is NaN. `unseen` is that of `predict`.

        Examples
        --------
        >>> import fastreg as fr
        >>> data = {"group": list("abab"), "y": [1, 2, 4, 5]}
        >>> fr.ols("y ~ group", data=data).build_design_matrix({"group": ["a", "b"]})
        array([[1., 0.],
               [1., 1.]])
        """
        return build_design_matrix(self, data, unseen)
