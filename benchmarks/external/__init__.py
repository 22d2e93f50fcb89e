"""Peers that run in another interpreter, either another Python or R, and time themselves there.

A worker process reads one JSON request a line from stdin, and writes one JSON reply a line to stdout after
REPLY_PREFIX. Arrays are passed in files. `worker.py` and `worker.R` implement the same commands:

    get_versions(libraries)                   -> interpreter, versions
    prepare_call(source, function, arguments) -> nothing; builds the call, untimed
    run_once(answer_file)                     -> seconds, warnings; writes the answer as float64
    measure_calls(min_seconds)                -> seconds, a list; repeats the call for min_seconds

A failed command replies with `missing`, the name of a library, or with `error` and `classes`.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

import numpy as np

from .encoding import Encoder

DIRECTORY = Path(__file__).resolve().parent
PROJECT_ROOT = DIRECTORY.parent.parent
REPLY_PREFIX = "@reply "  # separates replies from what libraries print
EXIT_TIMEOUT = 10.0
MAX_LOG_CHARACTERS = 2000


class PeerUnavailableError(Exception):
    """A peer's interpreter, library or program is not installed. The message says how to install it."""


class WorkerError(RuntimeError):
    """A worker exited, or its peer raised an exception whose class and base classes are named in `classes`."""

    def __init__(self, message: str, classes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.classes = frozenset(classes)


@dataclass(frozen=True)
class Interpreter:
    language: Literal["python", "r"]
    executable: str  # a path, or a name on PATH
    source: Path  # the file that defines the peer functions
    install_command: str

    def build_command(self) -> list[str]:
        executable = shutil.which(self.executable)
        if executable is None:
            raise PeerUnavailableError(f"no interpreter at {self.executable}; run `{self.install_command}`")
        if self.language == "r":
            return [executable, "--vanilla", str(DIRECTORY / "worker.R")]
        # -I ignores PYTHONPATH, whose packages are built for the harness's Python.
        return [executable, "-I", str(DIRECTORY / "worker.py")]


_PYTHON_IN_VENV = "Scripts/python.exe" if sys.platform == "win32" else "bin/python"
PYTHON = Interpreter(
    "python",
    os.environ.get("FASTREG_BENCH_PYTHON") or str(PROJECT_ROOT / ".venv-peers" / _PYTHON_IN_VENV),
    DIRECTORY / "peers.py",
    "make bench-peers-python",
)
R = Interpreter(
    "r",
    os.environ.get("FASTREG_BENCH_RSCRIPT") or str(PROJECT_ROOT / ".venv-r" / "bin" / "Rscript"),
    DIRECTORY / "peers.R",
    "make bench-peers-r",
)


class Worker:
    """A process that keeps one peer's data in memory, and is blocked on stdin between requests."""

    def __init__(self, interpreter: Interpreter) -> None:
        command = interpreter.build_command()
        self.interpreter = interpreter
        self.warning_classes: list[list[str]] = []  # the classes of each warning from the last `run_once`
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(TemporaryDirectory(prefix="fastreg-peer-")))
            self._log_path = self.directory / "stderr.log"
            # A file, since a pipe that nothing reads would fill and block the peer.
            with self._log_path.open("wb") as log:
                self.process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    encoding="utf-8",
                    errors="replace",
                )
            stack.callback(self._stop_process)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def get_versions(self, libraries: Sequence[str]) -> dict[str, str]:
        """The version of each of `libraries` that is installed, followed by the interpreter's."""
        reply = self._send_request("get_versions", libraries=list(libraries))
        versions = dict(reply["versions"])  # R encodes an empty mapping as []
        return {name: f"{version} ({reply['interpreter']})" for name, version in versions.items()}

    def prepare_call(self, function: str, /, **arguments: Any) -> None:
        """Transfer `arguments`, and pass them to `function` of the interpreter's `source`."""
        with TemporaryDirectory(dir=self.directory) as directory:
            encoder = Encoder(Path(directory), for_r=self.interpreter.language == "r")
            source, encoded = str(self.interpreter.source), encoder.encode_value(arguments)
            self._send_request("prepare_call", source=source, function=function, arguments=encoded)

    def run_once(self) -> tuple[float, np.ndarray]:
        """The seconds of one call, and its answer flattened in C order."""
        answer_file = self.directory / "answer.bin"
        reply = self._send_request("run_once", answer_file=str(answer_file))
        self.warning_classes = reply["warnings"]
        return reply["seconds"], np.fromfile(answer_file)

    def measure_calls(self, min_seconds: float) -> list[float]:
        """The seconds of each call: at least one, repeated until `min_seconds` have passed."""
        return self._send_request("measure_calls", min_seconds=min_seconds)["seconds"]

    def _send_request(self, command: str, **fields: Any) -> dict[str, Any]:
        request = json.dumps({"command": command, **fields}, allow_nan=False)
        with suppress(BrokenPipeError):  # reported below, with the exit status
            print(request, file=self.process.stdin, flush=True)
        line = next((line for line in self.process.stdout if line.startswith(REPLY_PREFIX)), None)
        executable = self.interpreter.executable
        if line is None:
            status = self.process.wait()
            log = self._log_path.read_text(encoding="utf-8", errors="replace")[-MAX_LOG_CHARACTERS:]
            raise WorkerError(f"{executable} exited with status {status} during {command!r}:\n{log}")
        reply = json.loads(line.removeprefix(REPLY_PREFIX))
        if "missing" in reply:
            install_command = self.interpreter.install_command
            raise PeerUnavailableError(f"{executable} has no {reply['missing']}; run `{install_command}`")
        if "error" in reply:
            raise WorkerError(f"{command!r} failed in {executable}:\n{reply['error']}", reply["classes"])
        return reply

    def _stop_process(self) -> None:
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()


def start_worker(interpreter: Interpreter, function: str, /, **arguments: Any) -> Worker:
    """A worker that has prepared `function(**arguments)`. The caller closes it."""
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(interpreter))
        worker.prepare_call(function, **arguments)
        stack.pop_all()
    return worker


def query_versions(interpreter: Interpreter, libraries: Sequence[str]) -> dict[str, str]:
    """`Worker.get_versions`, or an empty dict if `interpreter` is not installed."""
    try:
        with Worker(interpreter) as worker:
            return worker.get_versions(libraries)
    except PeerUnavailableError:
        return {}
