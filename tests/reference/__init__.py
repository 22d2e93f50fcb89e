"""R's results for simulated data, as written by make_reference.R."""

import json
from pathlib import Path

import numpy as np

_REFERENCE = json.loads((Path(__file__).parent / "reference.json").read_text())
DATA = {name: np.array(values) for name, values in _REFERENCE["data"].items()}
X = np.c_[DATA["x0"], DATA["x1"], DATA["x2"]]
CASES = _REFERENCE["cases"]


def format_case_id(case):
    return "-".join(f"no_{key}" if value is False else str(value) for key, value in case["options"].items())
