"""Fits of tables, formulas and sparse matrices equal reference fits of the dense design matrix."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr
from tests.support import oracles
from tests.support.datasets import LIBRARIES, make_housing_data, make_table

pytest.importorskip("formulaic")
N_ROWS = 360
RNG = np.random.default_rng(1)
HOUSING_DATA = make_housing_data(N_ROWS) | {
    "shop": RNG.permutation(N_ROWS) % 12,
    "sold": RNG.random(N_ROWS) < 0.4,
    "visits": RNG.poisson(3, N_ROWS),
    "weight": RNG.uniform(0.5, 2, N_ROWS),
    "stamp": 1.8e12 + 1000.0 * RNG.permutation(N_ROWS),
}
CITY = HOUSING_DATA["city"][:, None] == ["Oslo", "Århus"]
SHOP = HOUSING_DATA["shop"][:, None] == np.arange(1, 12)
FORMULA = "stamp + city * area + C(shop) + log(age)"
DESIGN = np.c_[
    HOUSING_DATA["stamp"],
    CITY,
    HOUSING_DATA["area"],
    SHOP,
    np.log(HOUSING_DATA["age"]),
    CITY * HOUSING_DATA["area"][:, None],
]


def assert_matches_reference(fit, expected, is_glm=False):
    param_rtol, std_error_fraction, std_error_rtol = (1e-8, 1e-6, 1e-6) if is_glm else (1e-10, 1e-8, 1e-9)
    tolerance = np.maximum(param_rtol * np.abs(expected.params), std_error_fraction * expected.std_errors)
    assert np.all(np.abs(fit.params - expected.params) <= tolerance)
    assert_allclose(fit.std_errors, expected.std_errors, rtol=std_error_rtol)


@pytest.mark.parametrize("library", LIBRARIES)
def test_least_squares_of_a_formula(library):
    table = make_table(library, HOUSING_DATA)
    fit = fr.ols(f"price ~ {FORMULA}", data=table, weights="weight", offset="rooms")
    expected = oracles.fit_ols(
        DESIGN, HOUSING_DATA["price"], HOUSING_DATA["weight"], offset=HOUSING_DATA["rooms"]
    )
    assert_matches_reference(fit, expected)
    assert_allclose(fit.predict(table, offset="rooms"), expected.fitted, atol=1e-8)
    row = {name: column[7].item() for name, column in HOUSING_DATA.items()}
    assert_allclose(
        pickle.loads(pickle.dumps(fit)).predict(row, offset=row["rooms"]), expected.fitted[7], atol=1e-8
    )


@pytest.mark.parametrize("input_format", ["formula", "csr", "csc"])
@pytest.mark.parametrize(
    "covariance_options",
    [{}, {"cov_type": "HC3"}, {"clusters": HOUSING_DATA["kind"]}],
    ids=["classical", "HC3", "clusters"],
)
@pytest.mark.parametrize(
    ("family", "y"), [("gaussian", "price"), ("binomial", "sold"), ("poisson", "visits")]
)
def test_families_and_robust_errors(input_format, covariance_options, family, y):
    options = {"weights": HOUSING_DATA["weight"], "family": family, **covariance_options}
    if input_format == "formula":
        fit = fr.glm(f"{y} ~ {FORMULA}", data=HOUSING_DATA, **options)
    else:
        fit = fr.glm(sparse.coo_array(DESIGN).asformat(input_format), HOUSING_DATA[y], **options)
    assert_matches_reference(fit, oracles.fit_glm(DESIGN, HOUSING_DATA[y], **options), is_glm=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_dropped_rows_stay_aligned_with_weights_offsets_and_clusters(library):
    incomplete_data = {name: column.tolist() for name, column in HOUSING_DATA.items()}
    for row, name in enumerate(["price", "city", "shop", "age", "area", "weight", "rooms", "kind"]):
        incomplete_data[name][row] = None
    incomplete_data["city"][0] = incomplete_data["kind"][0] = "Atlantis"
    incomplete_data["weight"][8], incomplete_data["area"][8], incomplete_data["city"][8] = (
        0.0,
        np.inf,
        "Avalon",
    )
    options = {"weights": "weight", "offset": "rooms", "clusters": "kind"}
    fit = fr.ols(f"price ~ {FORMULA}", data=make_table(library, incomplete_data), missing="drop", **options)
    assert fit.n_obs == N_ROWS - 9
    assert_matches_reference(
        fit,
        oracles.fit_ols(
            DESIGN[9:], HOUSING_DATA["price"][9:], **{k: HOUSING_DATA[v][9:] for k, v in options.items()}
        ),
    )


def test_ridge_gives_every_level_a_coefficient():
    fit = fr.ols(["city", "area"], "price", data=HOUSING_DATA, l2=3.0)
    design = np.c_[HOUSING_DATA["city"] == "Lima", CITY, HOUSING_DATA["area"]]
    assert_allclose(fit.params, oracles.fit_ols(design, HOUSING_DATA["price"], l2=3.0).params, rtol=1e-9)


def test_a_level_whose_outcomes_are_all_one_is_separated():
    with pytest.warns(fr.SeparationWarning, match="Oslo"):
        fit = fr.logistic("I(sold | (city == 'Oslo')) ~ area + city", data=HOUSING_DATA)
    other_rows = ~CITY[:, 0]
    expected = oracles.fit_glm(
        np.c_[HOUSING_DATA["area"], CITY[:, 1]][other_rows], HOUSING_DATA["sold"][other_rows]
    )
    assert_allclose(fit.params, np.insert(expected.params, 2, np.inf), rtol=1e-6)


def test_intercept_only_model_predicts_the_mean():
    assert_allclose(
        fr.ols("price ~ 1", data=HOUSING_DATA).predict(HOUSING_DATA),
        np.full(N_ROWS, HOUSING_DATA["price"].mean()),
    )


@pytest.mark.parametrize("labels", [["a", "b", "a", None, "b"], ["a", "a", "a", None, "a"]])
def test_a_missing_level_raises_in_a_fit_and_in_a_prediction(labels):
    table = {"x": [1, 2, 4, 3, 7], "g": labels}
    with pytest.raises(ValueError, match=r"'g'.*row 3"):
        fr.ols(table, [1, 2, 3, 4, 5])
    fit = fr.ols(table, [1, 2, 3, 4, 5], missing="drop")
    assert fit.n_obs == 4
    assert np.isnan(fit.predict(table)).tolist() == [False, False, False, True, False]
    with pytest.raises(ValueError, match=r"'g'.*row 3"):
        fr.ols({name: column[:3] for name, column in table.items()}, [1, 2, 3]).predict(table)


def test_an_id_column_is_rejected():
    with pytest.raises(ValueError, match="'customer'"):
        fr.logistic({"customer": np.arange(60_000).astype(str)}, np.arange(60_000) % 2)
