"""fastreg's spelling of the options of R and statsmodels, for error messages."""

from collections.abc import Callable
from functools import wraps

_CLUSTER_ADVICE = "omit cov_type and pass clusters="
_NEGATIVE_BINOMIAL_ADVICE = "write family=fastreg.NegativeBinomial(), which estimates theta"
_HAC_ADVICE = "write cov_type='HAC', with max_lag= and time="
# The keys are in lower case, without punctuation.
_ADVICE_BY_VALUE = {
    "cov_type": {
        **dict.fromkeys(("cluster", "clustered", "crv1", "twoway"), _CLUSTER_ADVICE),
        **dict.fromkeys(("robust", "hetero", "white"), "write cov_type='HC1'"),
        **dict.fromkeys(("nonrobust", "iid", "unadjusted"), "write cov_type='classical'"),
        **dict.fromkeys(("nw", "neweywest", "dk", "driscollkraay", "hac", "hacgroupsum"), _HAC_ADVICE),
    },
    "family": {
        "quasipoisson": "write family='poisson', dispersion='pearson'",
        "quasibinomial": "write family='binomial', dispersion='pearson'",
        **dict.fromkeys(("negativebinomial", "negbin", "nb"), _NEGATIVE_BINOMIAL_ADVICE),
        **{link: f"write family='binomial', link={link!r}" for link in ("logit", "probit", "cloglog")},
    },
}
_ADVICE_BY_KEYWORD = {
    "exposure": 'pass its logarithm as offset=, as in offset="log(exposure)"',
    "freq_weights": "write weights=..., weight_kind='frequency'",
    **dict.fromkeys(("var_weights", "sample_weight"), "write weights="),
    **dict.fromkeys(("cov_kwds", "vcov"), "write cov_type=, clusters=, time= or max_lag="),
    "subset": "filter the table, or give the other rows a weight of 0",
}


def describe_spelling(option_name: str, value: object) -> str:
    """The advice to append to the error about an invalid `value`, or an empty string."""
    key = "".join(filter(str.isalnum, value.lower())) if isinstance(value, str) else ""
    advice = _ADVICE_BY_VALUE[option_name].get(key)
    return f"; {advice}" if advice else ""


def explain_foreign_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Add advice to the TypeError that `function` raises for a keyword of R or statsmodels."""

    @wraps(function)
    def call_function(*args: P.args, **options: P.kwargs) -> R:
        if options and (names := _ADVICE_BY_KEYWORD.keys() & options.keys()):
            raise TypeError(
                f"{function.__name__}() has no option {min(names)}=; {_ADVICE_BY_KEYWORD[min(names)]}"
            )
        return function(*args, **options)

    return call_function
