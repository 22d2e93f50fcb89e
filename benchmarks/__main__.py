"""Time fastreg against its peers."""

import argparse
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import fastreg as fr

from . import cases, machine
from .harness import (
    Case,
    find_fastest_peer,
    format_duration,
    format_ratio,
    meets_target,
    print_skipped_peers,
    run_comparison,
)

RESULTS_PATH = Path(__file__).with_name("results.json")
MIN_ROW_COUNT = 2000  # the lower limit for `--shrink`
MAX_OTHER_CPU_LOAD = (
    0.2  # in cores; above it, threaded BLAS can be 100 times slower, which invalidates ratios
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", help="run the cases whose area/name contains any of these")
    parser.add_argument("--list", action="store_true", help="print the case names and exit")
    parser.add_argument("--alone", action="store_true", help="time fastreg without its peers")
    parser.add_argument(
        "--skip-slow-peers", action="store_true", help="omit the peers that are known to be slow"
    )
    parser.add_argument("--shrink", type=int, default=1, metavar="K", help="divide each row count by K")
    parser.add_argument("--save", action="store_true", help=f"merge the results into {RESULTS_PATH.name}")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write this run's raw results as JSON")
    options = parser.parse_args()
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output must be a file in an existing directory, got {options.output}")
    if options.output and options.output.resolve() == RESULTS_PATH.resolve():
        parser.error(f"--output would overwrite {RESULTS_PATH.name}; use --save to merge results into it")
    if options.save and (options.alone or options.shrink != 1):
        parser.error(
            "--save stores full-size results with peers, and cannot be combined with --alone or --shrink"
        )
    if not cases.select_cases(options.filters):
        parser.error(f"no case matches {options.filters}; --list prints the case names")
    return options


def run_case(case: Case, options: argparse.Namespace) -> dict[str, Any]:
    row_count = max(case.row_count // options.shrink, min(case.row_count, MIN_ROW_COUNT))
    if case.unit:
        return {"value": case.build(row_count, case.column_count), "unit": case.unit, "target": case.target}
    comparison = case.build(row_count, case.column_count)
    peers = [
        peer
        for peer in comparison.peers
        if not (options.alone or (options.skip_slow_peers and peer.known_slow))
    ]
    try:
        start, other_cpu_seconds = time.perf_counter(), machine.get_other_cpu_seconds()
        result = run_comparison(
            comparison, peers, round_count=5 if case.target > 1 or comparison.baseline else 3
        )
        result["busy"] = machine.get_other_cpu_seconds() - other_cpu_seconds > MAX_OTHER_CPU_LOAD * (
            time.perf_counter() - start
        )
    finally:
        comparison.close()
    if case.single_gram_pass:
        result["floor"] = machine.estimate_gram_floor(row_count, case.column_count)
        result["floor_target"] = case.floor_target
    return result | {"target": case.target}


def format_result(result: dict[str, Any]) -> str:
    if "unit" in result:
        parts = [f"{result['value']:.1f} {result['unit']}".rjust(9), f"at most {result['target']:g}"]
    else:
        seconds = result["seconds"]
        parts = [format_duration(seconds).rjust(9)]
        if peer := find_fastest_peer(result):
            parts.append(f"{peer[0]} {format_duration(peer[1])}")
            parts.append(f"{format_ratio(peer[1] / seconds)} (target {result['target']:g}x)")
        if baseline := result.get("baseline"):
            parts.append(
                f"{seconds / baseline['seconds']:.2f} of {baseline['name']} (at most {baseline['limit']:.3g})"
            )
        if "floor" in result:
            parts.append(f"floor {result['floor'] / seconds:.0%}")
        parts += [f"[{name} {reason}]" for name, reason in result["rejected"].items()]
        parts += [f"[{name} skipped]" for name in result["skipped"]]
        if result["busy"]:
            parts.append("[MACHINE BUSY: run again]")
    return "  ".join(parts if meets_target(result) else [*parts, "MISSED"])


def merge_saved_result(name: str, result: dict[str, Any], description: dict[str, Any]) -> None:
    """Merge `result` into RESULTS_PATH, and delete any results from other hardware."""
    saved = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    is_same_hardware = saved and all(saved["machine"][key] == description[key] for key in ("cpu", "cores"))
    result = {key: value for key, value in result.items() if key != "samples"}
    merged = {"machine": description, "cases": (saved["cases"] if is_same_hardware else {}) | {name: result}}
    RESULTS_PATH.write_text(json.dumps(merged, indent=1) + "\n")


def write_output(options: argparse.Namespace, description: dict[str, Any], results: dict[str, Any]) -> None:
    """Write `results` in the format of RESULTS_PATH, with the options and the build that produced them."""
    settings = {name: getattr(options, name) for name in ("filters", "alone", "skip_slow_peers", "shrink")}
    package_directory = str(Path(fr.__file__).resolve().parent)
    output = {"machine": description, "package": package_directory, "options": settings, "cases": results}
    options.output.write_text(json.dumps(output, indent=1) + "\n")


def main() -> int:
    options = parse_arguments()
    selected = {f"{area}/{case.name}": case for area, case in cases.select_cases(options.filters)}
    if options.list:
        print(*selected, sep="\n")
        return 0

    description = machine.describe_machine() if options.save or options.output else {}
    start, failure_count, results, skipped_peers = time.perf_counter(), 0, {}, {}
    for name, case in selected.items():
        print(name.ljust(48), end="", flush=True)
        try:
            result = results[name] = run_case(case, options)
        except ModuleNotFoundError as error:
            print(f"skipped: needs {error.name}")
        except Exception:
            failure_count += 1
            print("FAILED\n" + traceback.format_exc(limit=-3))
        else:
            print(format_result(result))
            skipped_peers |= result.get("skipped", {})
            if options.save:
                merge_saved_result(name, result, description)
        if options.output:  # after every case, so that an interrupted run keeps its results
            write_output(options, description, results)
    print_skipped_peers(skipped_peers)
    print(f"{time.perf_counter() - start:.0f} s in total")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
