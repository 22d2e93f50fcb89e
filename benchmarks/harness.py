"""The types that define a benchmark case, and the functions that verify and time its calls."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from .external import PeerUnavailableError, Worker

type Call = Callable[[], Any]

PAUSE_SECONDS = 0.15  # OpenBLAS's threads spin after a call, and would take a core from the next sample
MIN_SAMPLE_SECONDS = 0.03  # a sample is the median of the calls that start within this time
LONG_CALL_SECONDS = 0.5  # warm-up is negligible in a longer first call, so that call counts as a sample
SINGLE_RUN_SECONDS = 3.0  # a longer call gets one sample
EARLY_STOP_RATIO = 1.3  # sampling of a peer stops once its minimum is this multiple of the best peer's median


@dataclass(frozen=True)
class Peer:
    """Another implementation that computes the same answer as fastreg."""

    name: str
    # Untimed. Raises ModuleNotFoundError or PeerUnavailableError if the peer is not installed.
    prepare: Callable[[], Call | Worker]
    read_answer: Callable[[Any], Any] = np.asarray  # untimed; extracts the answer from the call's result
    known_slow: bool = False  # not expected to be the fastest, so `--skip-slow-peers` omits it
    must_agree: bool = False  # implemented in this project, so a different answer is a bug and raises


@dataclass(frozen=True)
class Baseline:
    """A related call whose time bounds fastreg's, such as the same fit on a contiguous array."""

    name: str
    call: Call
    limit: float  # the maximum ratio of fastreg's time to this call's


@dataclass(frozen=True)
class Comparison:
    """The calls to time on one data set. `fastreg_call` returns the answer that `peers` must match."""

    fastreg_call: Call
    peers: Sequence[Peer] = ()
    baseline: Baseline | None = None
    tolerance: float = 1e-6
    close: Call = lambda: None


@dataclass(frozen=True)
class Case:
    """One row of a table. `build(row_count, column_count)` returns a Comparison, or a number if `unit` is set."""

    key: str
    description: str
    row_count: int
    column_count: int
    build: Callable[[int, int], Any]
    target: float = 1.0  # the minimum speed-up over the fastest peer, or the maximum value in `unit`
    unit: str | None = None
    single_gram_pass: bool = False  # whether the hardware floor applies
    floor_target: float = 0.0  # the minimum of the hardware floor over fastreg's time
    opt_in: bool = False  # runs only when a filter is its exact key

    @property
    def name(self) -> str:
        return f"{self.key}-{self.row_count}x{self.column_count}" if self.row_count else self.key


@dataclass(frozen=True)
class _LocalTimer:
    """Times a call in this process, with the methods of an external `Worker`."""

    call: Call

    def run_once(self) -> tuple[float, Any]:
        start = time.perf_counter()
        result = self.call()
        return time.perf_counter() - start, result

    def measure_calls(self, min_seconds: float) -> list[float]:
        call, durations = self.call, []
        deadline = time.perf_counter() + min_seconds
        while (start := time.perf_counter()) < deadline or not durations:
            call()
            durations.append(time.perf_counter() - start)
        return durations


@dataclass
class _Sampler:
    timer: _LocalTimer | Worker
    known_slow: bool = False
    samples: list[float] = field(default_factory=list)
    first_call_seconds: float = 0.0

    def run_first_call(self) -> Any:
        self.first_call_seconds, result = self.timer.run_once()
        # A worker is a new process, so its first call may include imports and JIT compilation.
        if self.first_call_seconds > LONG_CALL_SECONDS and not isinstance(self.timer, Worker):
            self.samples.append(self.first_call_seconds)
        return result

    def take_sample(self) -> None:
        time.sleep(PAUSE_SECONDS)
        self.samples.append(median(self.timer.measure_calls(MIN_SAMPLE_SECONDS)))

    def needs_sample(self, best_seconds: float = np.inf) -> bool:
        if not self.samples:
            return True
        has_enough = len(self.samples) >= 3 and self.seconds > LONG_CALL_SECONDS
        if has_enough or min(self.first_call_seconds, *self.samples) > SINGLE_RUN_SECONDS:
            return False
        # Stopping a peer after one noisy sample would overstate the speed-up.
        if not self.known_slow and len(self.samples) < 2:
            return True
        return min(self.first_call_seconds, *self.samples) < EARLY_STOP_RATIO * best_seconds

    @property
    def seconds(self) -> float:
        return median(self.samples) if self.samples else np.inf


def compute_relative_error(answer: Any, reference: Any) -> float:
    """max |answer - reference| / max |reference|, over the entries where `reference` is finite."""
    answer, reference = np.ravel(answer), np.ravel(reference)
    finite = np.isfinite(reference)
    if answer.shape != reference.shape or not finite.any():
        return np.inf
    relative_error = np.abs(answer[finite] - reference[finite]).max() / np.abs(reference[finite]).max()
    return float(relative_error) if np.isfinite(relative_error) else np.inf


def run_comparison(comparison: Comparison, peers: Sequence[Peer], round_count: int) -> dict[str, Any]:
    """Verify the answers of `peers`, sample all calls in alternation, and return their median seconds."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as workers:
        fastreg_sampler = _Sampler(_LocalTimer(comparison.fastreg_call))
        reference = fastreg_sampler.run_first_call()
        peer_samplers, rejected, skipped = _prepare_peers(peers, reference, comparison.tolerance, workers)
        reference_samplers = [fastreg_sampler]
        if comparison.baseline:
            reference_samplers.append(_Sampler(_LocalTimer(comparison.baseline.call)))
            reference_samplers[1].run_first_call()
        for _ in range(round_count):
            for sampler in reference_samplers:
                if sampler.needs_sample():
                    sampler.take_sample()
            for sampler in peer_samplers.values():
                if sampler.needs_sample(min(other.seconds for other in peer_samplers.values())):
                    sampler.take_sample()

    result = {
        "seconds": fastreg_sampler.seconds,
        "peers": {name: sampler.seconds for name, sampler in peer_samplers.items()},
        "rejected": rejected,
        "skipped": skipped,
        "samples": {"fastreg": fastreg_sampler.samples}
        | {name: sampler.samples for name, sampler in peer_samplers.items()},
    }
    if baseline := comparison.baseline:
        result["baseline"] = {
            "name": baseline.name,
            "seconds": reference_samplers[1].seconds,
            "limit": baseline.limit,
        }
    return result


def _prepare_peers(
    peers: Sequence[Peer], reference: Any, tolerance: float, workers: ExitStack
) -> tuple[dict[str, _Sampler], dict[str, str], dict[str, str]]:
    """Run each peer once, and return those that match `reference`, those that do not, and those not installed.

    The last two map each name to a reason. External workers are closed when `workers` exits.
    """
    peer_samplers, rejected, skipped = {}, {}, {}
    for peer in peers:
        try:
            prepared = peer.prepare()
        except ModuleNotFoundError as error:
            skipped[peer.name] = f"no module {error.name}; `make bench` installs it"
            continue
        except PeerUnavailableError as error:
            skipped[peer.name] = str(error)
            continue
        timer = workers.enter_context(prepared) if isinstance(prepared, Worker) else _LocalTimer(prepared)
        sampler = _Sampler(timer, peer.known_slow)
        relative_error = compute_relative_error(peer.read_answer(sampler.run_first_call()), reference)
        if relative_error <= tolerance:
            peer_samplers[peer.name] = sampler
        elif peer.must_agree:
            raise AssertionError(f"fastreg and {peer.name} differ by {relative_error:.1e}")
        else:
            rejected[peer.name] = f"off by {relative_error:.0e}"
    return peer_samplers, rejected, skipped


def find_fastest_peer(result: dict[str, Any]) -> tuple[str, float] | None:
    return min(result.get("peers", {}).items(), key=lambda peer: peer[1], default=None)


def meets_target(result: dict[str, Any]) -> bool:
    """Whether a case's result meets its target, its floor target and its baseline's limit."""
    if "unit" in result:
        return result["value"] <= result["target"]
    if result.get("floor", 0) < result.get("floor_target", 0) * result["seconds"]:
        return False
    peer, baseline = find_fastest_peer(result), result.get("baseline")
    if peer and peer[1] < result["target"] * result["seconds"]:
        return False
    return not baseline or result["seconds"] <= baseline["limit"] * baseline["seconds"]


def print_skipped_peers(skipped_peers: dict[str, str]) -> None:
    if skipped_peers:
        print("\nThese peers are not installed, so speed-ups may be overstated:")
    for name, reason in skipped_peers.items():
        print(f"  {name}: {reason}")


def format_duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * factor:.3g}'):g} {unit}"


def format_ratio(ratio: float) -> str:
    """Two or three digits, rounded down so that a ratio just below its target is not printed as the target."""
    digits = 0 if ratio >= 100 else 1 if ratio >= 2 else 2
    return f"{np.floor(ratio * 10**digits) / 10**digits:.{digits}f}x"
