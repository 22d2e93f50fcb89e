"""The example of a cross-validated path runs, and writes a path that loads."""

import shutil

import fastreg as fr
from tests.test_docs import ROOT, run_script


def test_the_example_selects_rating_factors(tmp_path):
    assert "rating factors remain" in run_script(
        tmp_path / shutil.copy(ROOT / "examples/insurance.py", tmp_path)
    )
    path = fr.load(tmp_path / "insurance.json")
    assert 0 < path.one_se_index < path.best_index < len(path) - 1 and path.kkt_violations.max() <= 1e-6
