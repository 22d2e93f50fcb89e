"""The result of a hypothesis test."""

import math
from dataclasses import dataclass

from scipy.special import chdtrc, fdtrc

from fastreg._utils.public_module import set_public_module


@set_public_module
@dataclass(frozen=True, repr=False)
class HypothesisTest:
    """An F test on `df` and `denominator_df` degrees of freedom, or a chi-square test if the latter is infinite.

    `method` names the test, such as "Wald" or "Likelihood-ratio".
    """

    method: str
    statistic: float
    df: int
    denominator_df: float = math.inf

    @classmethod
    def from_chi_square(cls, method: str, chi_square: float, df: int, test_df: float) -> HypothesisTest:
        """The test of `chi_square`, which becomes the F statistic ``chi_square / df`` if `test_df` is finite."""
        statistic = chi_square if math.isinf(test_df) else chi_square / df if df else math.nan
        return cls(method, float(statistic), int(df), test_df)

    @property
    def p_value(self) -> float:
        if not self.df:
            return math.nan
        if math.isinf(self.denominator_df):
            return float(chdtrc(self.df, self.statistic))
        return float(fdtrc(self.df, self.denominator_df, self.statistic))

    def __repr__(self) -> str:
        distribution = (
            f"chi-square({self.df})"
            if math.isinf(self.denominator_df)
            else f"F({self.df}, {self.denominator_df:.15g})"
        )
        p_value = self.p_value
        p_text = f"= {p_value:.3g}" if p_value else "< 1e-300"
        return f"{self.method} test: {distribution} = {self.statistic:.6g}, p {p_text}"
