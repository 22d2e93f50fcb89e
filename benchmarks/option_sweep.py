"""Search for options and result members that cost far more than a plain fit, on every kind of column."""

import argparse
import inspect
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import fastreg as fr

from . import data
from .harness import format_duration

FORMULAS = {
    "float64": "a + b + c + d",
    "float32": "a32 + b32",
    "integer": "count + a",
    "boolean": "flag + a",
    "category": "a + many",
    "text": "a + text",
    "interaction": "few * a + many",
    "contrast": "a + C(many, contr.sum)",
    "spline": "bs(a, df=6) + poly(b, 3)",
    "expression": "log(weight) + I(a * b) + center(c)",
    "aliased": "a + b + total",
    "ill-conditioned": "year + I(year**2) + I(year**3)",
    "sparse": None,
}
SHARED_OPTIONS = {
    "weights": {"weights": "weight"},
    "frequency": {"weights": "count", "weight_kind": "frequency"},
    "offset": {"offset": "small"},
    "drop": {"missing": "drop"},
    "no intercept": {"intercept": False},
    "l2": {"l2": 1.0},
}
L1_OPTIONS = {
    "l1": {"l1": 50.0},
    "standardize": {"l1": 50.0, "standardize": True},
    "bounds": {"bounds": (0, np.inf)},
}
DEPENDENCE_OPTIONS = {
    "two-way clusters": {"clusters": ["cluster", "period"]},
    "HAC": {"cov_type": "HAC"},
    "HAC by period": {"cov_type": "HAC", "time": "period"},
}
ABSORB_OPTIONS = {"absorb": {"absorb": "group"}, "absorb two": {"absorb": ["group", "cluster"]}}
INSTRUMENT_OPTIONS = {"instruments": {"endogenous": "small", "instruments": "weight"}}
ROBUST_OPTIONS = {"HC1": {"cov_type": "HC1"}, "HC3": {"cov_type": "HC3"}, "clusters": {"clusters": "cluster"}}
GLM_OPTIONS = {"probit": {"link": "probit"}, "firth": {"firth": True}, "pearson": {"dispersion": "pearson"}}
WINDOW_OPTIONS = {"time": {"time": "period", "window": 3}, "halflife": {"window": None, "halflife": 100}}
SINGLE_FIT_OPTIONS = SHARED_OPTIONS | ROBUST_OPTIONS | L1_OPTIONS | DEPENDENCE_OPTIONS | ABSORB_OPTIONS
MULTINOMIAL_OPTIONS = {
    name: SINGLE_FIT_OPTIONS[name] for name in ("weights", "drop", "l2", "l1", "HC1", "clusters")
}
PATH_OPTIONS = {name: SINGLE_FIT_OPTIONS[name] for name in ("weights", "offset", "drop", "bounds")} | {
    "ridge": {"l1_ratio": 0.0},
    "cv": {"cv": 5},
}
# Each call with its outcome, the options that it always gets, and those to cross with the columns.
CALLS = {
    "ols": (fr.ols, "y", {}, SINGLE_FIT_OPTIONS | INSTRUMENT_OPTIONS),
    "logistic": (fr.logistic, "event", {}, SINGLE_FIT_OPTIONS | GLM_OPTIONS),
    "theta": (fr.glm, "visits", {"family": fr.NegativeBinomial()}, SINGLE_FIT_OPTIONS),
    "multinomial": (fr.glm, "choice", {"family": "multinomial"}, MULTINOMIAL_OPTIONS),
    "path": (fr.fit_path, "y", {}, PATH_OPTIONS),
    "logistic path": (fr.fit_path, "event", {"family": "binomial", "penalties": 30}, PATH_OPTIONS),
    "descent": (fr.gradient_descent, "y", {}, SHARED_OPTIONS),
    "grouped": (
        fr.grouped,
        "y",
        {"groups": "group"},
        SHARED_OPTIONS | ROBUST_OPTIONS | L1_OPTIONS | DEPENDENCE_OPTIONS,
    ),
    "grouped logistic": (
        fr.grouped,
        "event",
        {"groups": "group", "family": "binomial"},
        SHARED_OPTIONS | ROBUST_OPTIONS | GLM_OPTIONS,
    ),
    "rolling": (fr.rolling, "y", {"window": 250}, SHARED_OPTIONS | WINDOW_OPTIONS),
}
# A batch has a whole model for each group or row, so its size would be the result's, not an option's.
WIDE_COLUMN_KINDS = ("category", "interaction", "contrast", "sparse")
COLUMN_OPTIONS = ("weights", "offset", "clusters", "groups", "time", "absorb", "endogenous", "instruments")
ROWS_PER_GROUP = 500
MIN_REPEATED_SECONDS = 0.05  # a quicker call is timed three times


def make_table(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    X = data.make_design(row_count, 4)
    table = pd.DataFrame(X, columns=list("abcd"))
    draw = partial(rng.integers, size=row_count)
    return table.assign(
        a32=table.a.astype(np.float32),
        b32=table.b.astype(np.float32),
        total=table.a + table.b,
        year=draw(1990, 2025).astype(float),
        count=draw(1, 9),
        flag=draw(2) == 1,
        few=pd.Categorical(draw(20)),
        many=pd.Categorical(draw(100)),
        text=np.array(list("uvwxyz"))[draw(6)],
        weight=data.draw_weights(row_count),
        small=rng.normal(size=row_count) / 10,
        cluster=draw(50),
        group=draw(max(row_count // ROWS_PER_GROUP, 2)),
        y=data.draw_outcome(X),
        event=data.draw_outcome(X, "binomial"),
        visits=rng.negative_binomial(2, 0.4, row_count),
        choice=draw(3),
        period=np.arange(row_count) // 100,
    )


def measure_seconds(prepare_call: Callable[[], Callable[[], Any]]) -> float:
    """The least time of the call that `prepare_call` returns, which is not itself timed."""
    samples: list[float] = []
    while len(samples) < 3 and sum(samples) < MIN_REPEATED_SECONDS:
        call = prepare_call()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return min(samples)


def list_members(result: Any, X: Any, y: Any) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    """A reader for each public attribute and method, and for pickling."""
    yield "pickle", pickle.dumps
    for name in dir(type(result)):
        member = getattr(type(result), name)
        if name.startswith("_") or name == "save":
            continue
        if not callable(member):
            yield name, lambda result, name=name: getattr(result, name)
            continue
        parameters = inspect.signature(member).parameters
        arguments = {key: value for key, value in (("X", X), ("data", X), ("y", y)) if key in parameters}
        yield f"{name}()", partial(member, **arguments)


def generate_trials(
    table: pd.DataFrame, call_name: str, column_kind: str
) -> Iterator[tuple[str, Callable[[], Callable[[], Any]]]]:
    """Yield the plain fit, then the same with each option, then each member of its result."""
    function, outcome, fixed_options, crossed_options = CALLS[call_name]
    formula = FORMULAS[column_kind]
    X = table if formula else data.make_sparse_design(len(table), 100)

    def bind_fit(**options: Any) -> Callable[[], Any]:
        options = fixed_options | options
        if formula:
            return partial(function, f"{outcome} ~ {formula}", data=table, **options)
        columns = {key: table[value].to_numpy() for key, value in options.items() if key in COLUMN_OPTIONS}
        return partial(function, X, table[outcome].to_numpy(), **options | columns)

    result = bind_fit()()  # also imports the modules, which must not be timed
    yield "plain", bind_fit
    for option_name, options in crossed_options.items():
        yield option_name, partial(bind_fit, **options)
    stored = pickle.dumps(result)
    for member_name, read_member in list_members(result, X, None if formula else table[outcome].to_numpy()):
        try:
            read_member(result)
        except AttributeError, TypeError, ValueError:
            continue  # This kind of fit does not have the member, or it needs more arguments.
        # A copy has computed nothing yet.
        yield member_name, lambda read_member=read_member: partial(read_member, pickle.loads(stored))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.option_sweep", description=__doc__)
    parser.add_argument("filters", nargs="*", help="keep the call/columns that contain all of these")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--worst", type=int, default=30, help="how many trials the ranking shows")
    options = parser.parse_args()
    warnings.simplefilter("ignore", fr.CollinearityWarning)

    table, ranking, failure_count = make_table(options.rows), [], 0
    for call_name in CALLS:
        for column_kind in FORMULAS:
            name = f"{call_name}/{column_kind}"
            is_batch = "groups" in CALLS[call_name][2] or call_name == "rolling"
            if (is_batch and column_kind in WIDE_COLUMN_KINDS) or not all(f in name for f in options.filters):
                continue
            if call_name == "rolling" and column_kind in ("spline", "expression"):
                continue  # Their fitted state would let a window see later rows.
            for trial_name, prepare_call in generate_trials(table, call_name, column_kind):
                try:
                    seconds = measure_seconds(prepare_call)
                except (TypeError, ValueError, fr.ConvergenceError) as error:
                    failure_count += 1
                    print(f"{name}/{trial_name} FAILED {error!r}")
                    if trial_name == "plain":
                        break
                    continue
                if trial_name == "plain":
                    plain_seconds = seconds
                    print(name.ljust(36), format_duration(seconds).rjust(9), flush=True)
                ranking.append((seconds / plain_seconds, seconds, f"{name}/{trial_name}"))

    print("\nTime over that of the plain fit, worst first:")
    for ratio, seconds, name in sorted(ranking, reverse=True)[: options.worst]:
        print(f"{ratio:8.1f} {format_duration(seconds):>9}  {name}")
    print(f"\n{len(ranking)} trials timed, {failure_count} failed")
    return 1 if failure_count or not ranking else 0


if __name__ == "__main__":
    raise SystemExit(main())
