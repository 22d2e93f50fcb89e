"""The event study example runs, and draws its figure."""

import shutil
from pathlib import Path

from tests.test_docs import ROOT, run_script


def test_event_study(tmp_path):
    output = run_script(Path(shutil.copy(ROOT / "examples" / "event_study.py", tmp_path)))
    assert "Fixed effects: sid (50 levels), year (11 levels)" in output and "F(4, 49)" in output
    assert (tmp_path / "event_study.png").exists()
