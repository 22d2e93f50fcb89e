"""A pytest plugin that runs scikit-learn's own tests on fastreg's estimators.

PYTHONPATH=scripts python -m pytest -p sklearn_swap --pyargs sklearn.linear_model.tests.test_coordinate_descent
"""

import inspect

import pytest
from sklearn import linear_model

import fastreg.sklearn

ORIGINALS = {name: getattr(linear_model, name) for name in fastreg.sklearn.__all__}
# The test modules import the classes from here, after plugins are loaded.
for name in ORIGINALS:
    setattr(linear_model, name, getattr(fastreg.sklearn, name))


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Also swap the classes that a test module imports from scikit-learn's private modules."""
    for module in {inspect.getmodule(item.function) for item in items}:
        for name, original in ORIGINALS.items():
            if getattr(module, name, None) is original:
                setattr(module, name, getattr(fastreg.sklearn, name))
