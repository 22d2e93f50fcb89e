"""Neither the thread count nor the layout of the input changes a result."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastreg as fr
from tests.support.problems import assert_same_fit, simulate_problem

pytestmark = pytest.mark.filterwarnings("error")


def collect_outputs(fit):
    return np.r_[
        fit.params, fit.deviance, fit.null_deviance, fit.cov.ravel() if fit.has_errors else fit.history
    ]


OPERATIONS = {
    "ols": lambda X, y, **o: collect_outputs(fr.ols(X, y, **o)),
    "nearly perfect": lambda X, y, **o: collect_outputs(fr.ols(X, X[:, 0] + 1e-8 * y, **o)),
    "HC3": lambda X, y, **o: collect_outputs(fr.ols(X, y, cov_type="HC3", **o)),
    "clusters": lambda X, y, **o: collect_outputs(fr.logistic(X, y, clusters=np.arange(len(y)) % 501, **o)),
    "probit": lambda X, y, **o: collect_outputs(fr.glm(X, y, family="binomial", link="probit", **o)),
    "descent": lambda X, y, **o: collect_outputs(
        fr.gradient_descent(X, y, family="binomial", max_iter=4, tol=0, **o)
    ),
    "correlation": lambda X, y, **o: fr.correlation(X, **o),
    "gram": lambda X, y, **o: fr.kernels.gram(X, **o),
}


@pytest.fixture(scope="module", params=[(150_001, 7), (3001, 210)], ids=["tall", "wide"])
def problem(request):
    n_rows, n_columns = request.param
    return simulate_problem(1, "binomial", n_rows=n_rows, n_columns=n_columns)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_thread_count_gives_the_same_bits(problem, operation):
    single_threaded = OPERATIONS[operation](*problem, threads=1)
    for threads in [2, 7]:
        assert_array_equal(OPERATIONS[operation](*problem, threads=threads), single_threaded)


def copy_misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("call", [fr.ols, fr.logistic, partial(fr.ols, cov_type="HC2")])
@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        copy_misaligned,
        np.ndarray.tolist,
        np.ma.array,
        lambda a: a.astype(">f8"),
        lambda a: np.flip(np.flip(a).copy()),
        lambda a: np.repeat(a, 3, axis=-1)[..., ::3],
        lambda a: np.broadcast_to(a, a.shape),
    ],
)
def test_every_layout_gives_the_same_fit_and_is_left_unchanged(call, convert):
    X, y = simulate_problem(2, "binomial", n_rows=531, n_columns=6)
    weights = 1.0 + np.arange(531) % 3
    inputs = [convert(values.copy()) for values in (X, y, weights)]
    assert_same_fit(call(inputs[0], inputs[1], weights=inputs[2]), call(X, y, weights=weights), rtol=1e-10)
    for passed, original in zip(inputs, (X, y, weights), strict=True):
        assert_array_equal(passed, original)
