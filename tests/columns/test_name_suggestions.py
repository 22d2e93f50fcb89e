"""The error for an absent column suggests only a column of which the name is a misspelling."""

import pytest

import fastreg as fr

DATA = {name: [1.0, 2.0, 4.0] for name in ("y", "x", "wage", "exposure", "row_id", "income2019")}


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        *((name, "not evaluated") for name in ("log(x)", "np.log(exposure)", "1/wage", "-wage")),
        *((name, "its columns are") for name in ("log_exposure", "lwage", "wage2", "income2020")),
        ("exposrue", "did you mean 'exposure'"),
        ("RowID", "did you mean 'row_id'"),
        ("X", "did you mean 'x'"),
    ],
)
def test_hint_for_an_absent_outcome(name, hint):
    with pytest.raises(ValueError, match=hint):
        fr.ols(["x"], name, data=DATA)
