"""The benchmark harness runs peers in other interpreters, and reports the peers that are not installed."""

import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

# Importing the package changes the environment and disables logging, which must not affect other tests.
with mock.patch.dict(os.environ):
    from benchmarks import external, harness
logging.disable(logging.NOTSET)

SOURCES = {
    "python": """
import itertools, os, warnings
import numpy as np

def prepare_echo(value):
    return lambda: value, lambda result: result.toarray() if hasattr(result, "toarray") else result

def prepare_counter():
    return itertools.count(1).__next__, float

def prepare_layout(value):
    return lambda: [ord(value.dtype.kind), value.itemsize, *value.strides, *value.ravel()], np.asarray

def prepare_table(table):
    assert table["text"].dtype == "str" and list(table["text"]) == ["é", "b", "é"]
    return lambda: table["group"].cat.codes + 1 + table["x"], np.asarray

def prepare_verbose():
    def call():
        os.write(1, b"an incomplete line")
        os.write(2, b"x" * 100_000)
        warnings.warn("did not converge")
        return 1
    return call, float

def prepare_failure():
    def call():
        raise ValueError("singular design")
    return call, float

def prepare_exit():
    return lambda: (os.write(2, b"fatal error"), os._exit(3)), float

def prepare_missing_library():
    import fastreg_missing_library
""",
    "r": """
prepare_echo <- function(value) list(call = function() value, read_answer = as.matrix)
prepare_counter <- function() {
  count <- 0
  list(call = function() count <<- count + 1, read_answer = identity)
}
prepare_table <- function(table) {
  stopifnot(identical(table$text, c("\\u00e9", "b", "\\u00e9")))
  list(call = function() as.integer(table$group) + table$x, read_answer = identity)
}
prepare_verbose <- function() {
  call <- function() {
    cat("an incomplete line")
    message(strrep("x", 100000))
    warning("did not converge")
    1
  }
  list(call = call, read_answer = identity)
}
prepare_failure <- function() list(call = function() stop("singular design"))
prepare_exit <- function() list(call = function() { message("fatal error"); quit(status = 3) })
prepare_missing_library <- function() library("fastreg_missing_library")
""",
}
MATRIX = np.arange(12.0).reshape(4, 3)

python_only = pytest.mark.parametrize("interpreter", ["python"], indirect=True)


@pytest.fixture(params=SOURCES)
def interpreter(request, tmp_path, monkeypatch):
    language = request.param
    executable = sys.executable if language == "python" else external.R.executable
    if not shutil.which(executable):
        pytest.skip(f"needs `{external.R.install_command}`")
    monkeypatch.setattr(harness, "PAUSE_SECONDS", 0)
    source = tmp_path / f"peers.{'py' if language == 'python' else 'R'}"
    source.write_text(SOURCES[language], encoding="utf-8")
    return external.Interpreter(language, executable, source, "make example-peers")


def fetch_answer(worker, function, **arguments):
    worker.prepare_call(function, **arguments)
    return worker.run_once()[1]


def make_peer(name, interpreter, function, **arguments):
    return harness.Peer(name, partial(external.start_worker, interpreter, function, **arguments))


def compare_with_matrix(*peers):
    return harness.run_comparison(harness.Comparison(lambda: MATRIX), peers, round_count=2)


def test_values_are_transferred_exactly(interpreter):
    arrays = [MATRIX / 7, MATRIX.T, MATRIX[::-1, 1:], MATRIX.astype("f4"), MATRIX > 4, np.array([np.nan, 1])]
    integers = [np.array([-(2**31), 1]), np.array([2**40]), np.array([-128, 127], "i1"), np.empty(0, int)]
    with external.Worker(interpreter) as worker:
        for value in [*arrays, *integers, 0.1, -np.inf, np.int64(3)]:
            np.testing.assert_array_equal(fetch_answer(worker, "prepare_echo", value=value), np.ravel(value))
        for constructor in (sparse.csr_matrix, sparse.csc_array):
            answer = fetch_answer(worker, "prepare_echo", value=constructor(MATRIX))
            np.testing.assert_array_equal(answer, MATRIX.ravel())


@python_only
def test_python_workers_get_the_same_dtype_and_strides(interpreter):
    with external.Worker(interpreter) as worker:
        for value in (np.asfortranarray(MATRIX), MATRIX[:, :2], MATRIX.astype("f4"), MATRIX.astype("i4")):
            expected = [ord(value.dtype.kind), value.itemsize, *value.strides, *value.ravel()]
            assert fetch_answer(worker, "prepare_layout", value=value).tolist() == expected


def test_tables_keep_their_level_order_and_strings(interpreter):
    pd = pytest.importorskip("pandas")
    group = pd.Categorical(["a", "z", "a"], categories=["z", "a"])
    table = pd.DataFrame({"group": group, "text": ["é", "b", "é"], "x": [0.5, 0.25, 0]})
    with external.Worker(interpreter) as worker:
        assert fetch_answer(worker, "prepare_table", table=table).tolist() == [2.5, 1.25, 2]


@python_only
@pytest.mark.parametrize("value", [object(), np.array(["a"])], ids=["object", "string array"])
def test_unsupported_arguments_raise(interpreter, value):
    with pytest.raises(TypeError, match="cannot send"):
        external.start_worker(interpreter, "prepare_echo", value=value)


def test_a_worker_persists_between_requests_and_cleans_up_on_close(interpreter):
    with external.start_worker(interpreter, "prepare_counter") as worker:
        assert list(worker.directory.rglob("*.bin")) == []
        assert worker.run_once()[1] == 1
        assert len(worker.measure_calls(0)) == 1
        call_count = len(worker.measure_calls(0.01))
        assert worker.run_once()[1] == 3 + call_count
    assert worker.process.returncode == 0
    assert not worker.directory.exists()


def test_output_and_warnings_do_not_corrupt_replies(interpreter):
    with external.start_worker(interpreter, "prepare_verbose") as worker:
        assert worker.run_once()[1] == 1
        assert [classes[0] for classes in worker.warning_classes] in (["UserWarning"], ["simpleWarning"])
        assert len(worker.measure_calls(0)) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [("prepare_failure", "singular design"), ("prepare_exit", "status 3 during 'run_once':\nfatal error")],
)
def test_a_failing_peer_raises_and_all_workers_stop(interpreter, function, message):
    workers = [
        external.start_worker(interpreter, "prepare_echo", value=MATRIX),
        external.start_worker(interpreter, function),
    ]
    with pytest.raises(external.WorkerError, match=message):
        compare_with_matrix(
            harness.Peer("correct", lambda: workers[0]), harness.Peer("failing", lambda: workers[1])
        )
    assert all(worker.process.returncode is not None for worker in workers)


def test_only_peers_with_the_same_answer_are_timed(interpreter):
    result = compare_with_matrix(
        make_peer("correct", interpreter, "prepare_echo", value=MATRIX),
        make_peer("incorrect", interpreter, "prepare_echo", value=MATRIX * 1.01),
        harness.Peer("local", lambda: MATRIX.copy),
    )
    assert list(result["peers"]) == ["correct", "local"]
    assert result["rejected"] == {"incorrect": "off by 1e-02"}
    assert result["skipped"] == {}


@python_only
def test_the_result_is_the_workers_own_time_without_its_first_call(interpreter, monkeypatch):
    monkeypatch.setattr(external.Worker, "run_once", lambda self: (100.0, MATRIX))
    monkeypatch.setattr(external.Worker, "measure_calls", lambda self, min_seconds: [7.0, 8.0, 12.0])
    result = compare_with_matrix(make_peer("external", interpreter, "prepare_counter"))
    assert result["peers"] == {"external": 8.0}


def test_missing_interpreters_and_libraries_are_reported(interpreter, tmp_path, capsys):
    missing = replace(interpreter, executable=str(tmp_path / "missing"))
    result = compare_with_matrix(
        make_peer("first", missing, "prepare_counter"),
        make_peer("second", interpreter, "prepare_missing_library"),
    )
    assert result["peers"] == {}
    harness.print_skipped_peers(result["skipped"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"  first: no interpreter at {missing.executable}; run `make example-peers`",
        f"  second: {interpreter.executable} has no fastreg_missing_library; run `make example-peers`",
    ]
    assert external.query_versions(missing, ["numpy"]) == {}


def test_versions_are_reported_for_installed_libraries(interpreter):
    library = "numpy" if interpreter.language == "python" else "jsonlite"
    assert list(external.query_versions(interpreter, [library, "fastreg_missing_library"])) == [library]
    assert external.query_versions(interpreter, ["fastreg_missing_library"]) == {}


def run_benchmarks(*arguments):
    pytest.importorskip("psutil")
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=Path(harness.__file__).parent.parent,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONUTF8": "1"},
    )


def test_output_contains_the_raw_results_of_a_run_without_peers(tmp_path):
    pytest.importorskip("cpuinfo")
    path = tmp_path / "run.json"
    process = run_benchmarks("--alone", "--shrink", "2", "--output", path, "ols-100x5")
    assert process.returncode == 0, process.stdout + process.stderr
    output = json.loads(path.read_text())
    assert output["options"] == {
        "filters": ["ols-100x5"],
        "alone": True,
        "skip_slow_peers": False,
        "shrink": 2,
    }
    result = output["cases"]["least_squares/ols-100x5"]
    assert result["peers"] == {}
    assert result["seconds"] == np.median(result["samples"]["fastreg"])


def test_output_is_validated_before_any_case_runs(tmp_path):
    saved_results = Path(harness.__file__).with_name("results.json")
    for path in (tmp_path, tmp_path / "missing" / "run.json", saved_results):
        process = run_benchmarks("--list", "--output", path)
        assert process.returncode == 2
        assert "error: --output" in process.stderr
