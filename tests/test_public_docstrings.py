"""Objects that name `fastreg` as their module are invisible to --doctest-modules, so their examples run here."""

import doctest

import pytest

import fastreg as fr


@pytest.mark.parametrize(
    "name", [name for name in fr.__all__ if name != "kernels" and ">>>" in getattr(fr, name).__doc__]
)
def test_the_examples_of_a_public_name_run(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(fr, name), module=False):
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0
