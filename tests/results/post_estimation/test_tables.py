"""Regression tables show the fits' numbers, and no name can alter the markup."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import fastreg as fr

MARKUP_NAME = "<b>a|b_c</b> & *50%* `$x$` [#]\\ {~^}\nnext"


def read_html_rows(html):
    return [["".join(cell.itertext()) for cell in row] for row in ElementTree.fromstring(html).iter("tr")]


def test_cells_hold_the_estimates_of_each_fit(data):
    linear = fr.ols("y + k ~ x + city", data=data, cov_type="HC1")
    logistic = fr.logistic("event ~ z + x", data=data)
    rows = read_html_rows(fr.format_table({"A": linear, "B": logistic}, format="html", digits=9))
    assert rows[0] == ["", "A", "A", "B"]
    index = [row[0] for row in rows].index("x")
    for row, attribute in ((rows[index], "params"), (rows[index + 1], "std_errors")):
        expected = [*getattr(linear, attribute)[1], getattr(logistic, attribute)[2]]
        assert [float(cell.strip("*()")) for cell in row[1:]] == pytest.approx(expected, rel=1e-8)
    p_values = [*linear.p_values[1], logistic.p_values[2]]
    assert [cell.count("*") for cell in rows[index][1:]] == [
        (p < np.array([0.05, 0.01, 0.001])).sum() for p in p_values
    ]
    by_label = {row[0]: row[1:] for row in rows}
    assert by_label["z"][:2] == ["", ""]
    assert by_label["Outcome"] == ["y", "k", "event"]
    assert by_label["Standard errors"] == ["HC1", "HC1", "classical"]
    assert by_label["AIC"] == ["", "", f"{logistic.aic:.1f}"]


def test_terms_labels_and_ratios(data):
    fit = fr.logistic("event ~ x + city + z", data=data)
    options = {
        "terms": ["z", "city"],
        "labels": {"z": "Z"},
        "exponentiate": True,
        "level": 0.9,
        "stars": False,
    }
    rows = read_html_rows(fr.format_table(fit, format="html", **options))
    assert [row[0] for row in rows[1:7:2]] == ["Z", "city[T.Oslo]", "city[T.San José]"]
    assert rows[2][1] == "[{:#.4g}, {:#.4g}]".format(*np.exp(fit.conf_int(0.9)[-1]))


@pytest.mark.filterwarnings("ignore::fastreg.CollinearityWarning")
def test_aliased_and_penalized_estimates_have_no_errors(data):
    fits = [fr.ols("y ~ x + I(2 * x)", data=data, l2=l2) for l2 in (0, 1)]
    rows = read_html_rows(fr.format_table(fits, format="html"))
    assert rows[4][2] == "" and rows[5][:2] == ["I(2 * x)", "aliased"]


def test_names_are_escaped(data):
    fit = fr.ols(data[["x"]].set_axis([MARKUP_NAME], axis=1), data.y - 5)
    tables = {
        name: fr.format_table({MARKUP_NAME: fit}, format=name)
        for name in ("text", "markdown", "html", "latex")
    }
    one_line = MARKUP_NAME.replace("\n", " ")
    assert tables["text"].count(one_line) == 2
    rows = read_html_rows(tables["html"])
    assert rows[0][1] == rows[3][0] == MARKUP_NAME
    for line in tables["markdown"].partition("\n\n")[0].splitlines():
        assert re.findall(r"[|<>*_`$\[\]]", re.sub(r"\\.", "", line)) == ["|"] * 3
    escaped = (
        r"\textless{}b\textgreater{}a\textbar{}b\_c\textless{}/b\textgreater{} \& *50\%* `\$x\$` [\#]"
        r"\textbackslash{} \{\textasciitilde{}\textasciicircum{}\} next"
    )
    assert tables["latex"].count(escaped) == 2
    assert re.search(r"Intercept & \$-\$\d\.\d+\$\^\{\*+\}\$ \\\\", tables["latex"])
    assert "\n{}[x] &" in fr.format_table(fr.ols({"[x]": data.x}, data.y), format="latex")


def test_invalid_options_raise(data):
    fit = fr.ols("y ~ x", data=data)
    for options, message in [
        ({"format": "csv"}, "format must be"),
        ({"terms": ["z"]}, "terms names 'z'"),
        ({"labels": {"z": "Z"}}, "labels names 'z'"),
        ({"level": 95}, "level must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            fr.format_table([fit], **options)
    with pytest.raises(TypeError, match=r"column \(2\) is a str"):
        fr.format_table([fit, "fit"])


def test_summary_shows_only_the_selected_terms(data):
    fit = fr.ols("y ~ x + city + C(years)", data=data)
    lines = str(fit.summary(terms=["city", "x"])).splitlines()
    cells_by_name = {line.split("  ")[0]: line.split() for line in str(fit.summary()).splitlines()}
    names = ["city[T.Oslo]", "city[T.San José]", "x"]
    assert [line.split() for line in lines[4:7]] == [cells_by_name[name] for name in names]
    assert lines[7].startswith("---") and "Coefficients not shown: 5" in lines[8:]


def test_panel_fits_list_their_effects_instruments_and_clusters(data):
    fits = [
        fr.ols("y ~ x | years + city", data=data, clusters=["years", "w"]),
        fr.ols("y ~ 1 | years | x ~ z + k", data=data),
        fr.ols("y ~ x", data=data, cov_type="HAC", max_lag=2),
    ]
    by_label = {row[0]: row[1:] for row in read_html_rows(fr.format_table(fits, format="html"))}
    assert by_label["years effects"] == ["Yes", "Yes", "No"] and by_label["city effects"] == [
        "Yes",
        "No",
        "No",
    ]
    assert by_label["Instrumented"] == ["", "x", ""]
    assert by_label["Standard errors"] == ["cluster (years, w)", "classical", "HAC (lag 2)"]
    assert float(by_label["Within R-squared"][0]) == pytest.approx(fits[0].within_r2, rel=1e-3)
