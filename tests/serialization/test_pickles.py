"""The files in released_pickles/ and state_1_pickles/ are never rewritten: every version must load them."""

import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.serialization.cases import ROW_INDEX, TABLE, X, collect_fit_values, update_accumulator
from tests.serialization.stored_objects import OBJECT_FACTORIES
from tests.support.subprocesses import run_python_code

pytest.importorskip("formulaic")
pytest.importorskip("sklearn")
# The stored LogisticRegression has a deprecated `C`, and the formula of one fit an aliased column.
pytestmark = pytest.mark.filterwarnings("ignore:.*was deprecated in version 1.10", "ignore::UserWarning")

PATHS = sorted(Path(__file__).parent.glob("*_pickles/*.pickle"))


def collect_values(value):
    """The public values of a stored object, by name."""
    if isinstance(value, fr.Accumulator):
        return collect_fit_values(update_accumulator(value, ROW_INDEX < 24).fit())
    if isinstance(value, fr.Fit):
        return collect_fit_values(value)
    if isinstance(value, fr.GroupedFits | fr.RollingFits | fr.ScanResult):
        frame = value.to_frame().reset_index()
        return {name: frame[name].to_numpy() for name in frame} | {"repr": repr(value)}
    if callable(value):
        return collect_fit_values(value(X, TABLE["count"]))
    attributes = {name: getattr(value, name, 0) for name in ("coef_", "intercept_", "singular_", "rank_")}
    return attributes | {"predict": value.predict(X), "score": value.score(X, TABLE["hit"])}


def assert_same_values(actual, expected, rtol):
    assert type(actual) is type(expected)
    actual, expected = collect_values(actual), collect_values(expected)
    assert actual.keys() == expected.keys()
    for key in expected.keys() - {"n_iter"}:
        if np.asarray(expected[key]).dtype.kind in "OU":
            assert np.array_equal(actual[key], expected[key]), key
        else:
            assert_allclose(actual[key], expected[key], rtol=rtol, atol=rtol * 1e-4, err_msg=key)


def list_private_modules(data):
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    return {text for text in strings if text.startswith("fastreg.") and "._" in text}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_pickle_gives_the_values_of_a_new_object(path):
    loaded = pickle.loads(path.read_bytes())
    repickled = pickle.dumps(loaded)
    create_object = OBJECT_FACTORIES[path.name.partition(".")[0]]
    assert_same_values(loaded, create_object(), 1e-6)
    assert_same_values(pickle.loads(repickled), create_object(), 1e-6)
    assert list_private_modules(repickled) <= {"fastreg._serialization.pickle_state"}


@pytest.mark.parametrize("directory", ["released_pickles", "state_1_pickles"])
def test_every_kind_of_object_has_a_stored_pickle(directory):
    assert {
        path.name.partition(".")[0] for path in PATHS if path.parent.name == directory
    } == OBJECT_FACTORIES.keys()


@pytest.mark.parametrize("name", OBJECT_FACTORIES)
@pytest.mark.parametrize("copy_function", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_bitwise_equal(name, copy_function):
    value = OBJECT_FACTORIES[name]()
    assert_same_values(copy_function(value), value, 0)


def test_a_released_pickle_loads_before_fastreg_is_imported():
    path = Path(__file__).with_name("released_pickles") / "fit_formula.protocol5.pickle"
    code = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')).n_obs)"
    assert run_python_code(code, prelude="") == str(len(ROW_INDEX))


def test_a_newer_state_version_raises():
    restore, (cls, version, state) = OBJECT_FACTORIES["fit_array"]().__reduce__()
    with pytest.raises(ValueError, match="upgrade fastreg"):
        restore(cls, version + 1, state)
