"""Turn the saved results into the tables of docs/benchmarks.md and the chart docs/speed.svg."""

import json
from pathlib import Path
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from .__main__ import RESULTS_PATH
from .cases import AREAS
from .harness import Case, find_fastest_peer, format_duration, format_ratio

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
START_MARKER, END_MARKER = "<!-- speed:start -->", "<!-- speed:end -->"
COLUMNS = (
    "Job", "Size", "fastreg", "Fastest peer", "Speed-up", "Baseline", "Time / baseline", "Floor", "Other peers",
)  # fmt: skip
# The label of each bar of the chart, and its case.
MAIN_JOBS = {
    "Least squares, 1,000,000 x 20": "least_squares/ols-1000000x20",
    "Least squares, 50,000 x 500": "least_squares/ols-50000x500",
    "Logistic regression, 1,000,000 x 20": "glm/logistic-1000000x20",
    "Poisson regression, 1,000,000 x 20": "glm/poisson-1000000x20",
    "Negative binomial with theta, 1,000,000 x 20": "families/theta-1000000x20",
    "Multinomial, 200,000 x 20": "families/multinomial-200000x20",
    "Cross-validated lasso, 200,000 x 200": "paths/lasso_cv-200000x200",
    "Logistic lasso path, 50,000 x 100": "paths/logistic_path-50000x100",
    "Two fixed effects, 1,000,000 x 10": "fixed_effects/year-1000000x10",
    "Poisson with fixed effects, 1,000,000 x 5": "fixed_effects/counts-1000000x5",
    "Two-stage least squares, 1,000,000 x 5": "dependent_errors/two-stage-1000000x5",
    "Newey-West errors, 1,000,000 x 20": "dependent_errors/newey-west-1000000x20",
    "A fit for each group, 1,000,000 x 5": "many/grouped-1000000x5",
    "Rolling windows, 1,000,000 x 5": "many/rolling-1000000x5",
    "Scan of a .pgen, 20,000 x 20,000": "scans/pgen-20000x20000",
}

type Row = tuple[Case, dict[str, Any]]


def format_size(case: Case) -> str:
    return f"{case.row_count:,} x {case.column_count:,}" if case.row_count else ""


def format_cells(case: Case, result: dict[str, Any]) -> dict[str, str]:
    row = {"Job": case.description, "Size": format_size(case)}
    if unit := result.get("unit"):
        return row | {"fastreg": f"{result['value']:.1f} {unit}"}
    if result["busy"]:
        return row | {"fastreg": "not measured: the machine was busy"}

    seconds = result["seconds"]
    if peer := find_fastest_peer(result):
        row |= {
            "Fastest peer": f"{peer[0]}, {format_duration(peer[1])}",
            "Speed-up": format_ratio(peer[1] / seconds),
        }
    if baseline := result.get("baseline"):
        row["Baseline"] = f"{baseline['name']}, {format_duration(baseline['seconds'])}"
        row["Time / baseline"] = f"{seconds / baseline['seconds']:.2f}"
    if "floor" in result:
        row["Floor"] = f"{result['floor'] / seconds:.0%}"
    slower = sorted(result["peers"].items(), key=lambda other: other[1])[1:]
    others = [f"{name} {format_duration(time)}" for name, time in slower]
    others += [f"{name} not counted ({reason})" for name, reason in result["rejected"].items()]
    others += [f"{name} not installed" for name in result.get("skipped", ())]
    return row | {
        "fastreg": format_duration(seconds),
        "Other peers": "; ".join(others),
    }


def format_table(rows: list[Row]) -> str:
    formatted_rows = [format_cells(*row) for row in rows]
    columns = [column for column in COLUMNS if any(row.get(column) for row in formatted_rows)]
    lines = [
        columns,
        ["---"] * len(columns),
        *([row.get(column, "") for column in columns] for row in formatted_rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_hardware(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, {machine['cores']} cores, {machine['runtime']['target']} kernels"


def format_introduction(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"Every table was measured on {format_hardware(machine)}, with {machine['runtime']['threads']} threads "
        f"({machine['system']}; {machine['bytes_per_second'] / 1e9:.0f} GB/s and "
        f"{machine['flops_per_second'] / 1e9:.0f} GFLOP/s measured).\n\n"
        f"Versions: Python {machine['python']}, {versions}."
    )


def draw_chart(results: dict[str, Any], machine: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(MAIN_JOBS)), layout="constrained")
    ax = figure.subplots()
    for index, name in enumerate(MAIN_JOBS.values()):
        peer_name, seconds = find_fastest_peer(results[name])
        ratio = seconds / results[name]["seconds"]
        ax.barh(index, ratio - 1, left=1, height=0.7, color="#2a6fb0")
        ax.text(1.05 * max(ratio, 1), index, f"{format_ratio(ratio)} {peer_name}", va="center", size=9)
    ax.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    ax.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    ax.set_yticks(range(len(MAIN_JOBS)), MAIN_JOBS, size=9)
    ax.set(xlim=(0.8, 5 * ax.dataLim.xmax), ylim=(len(MAIN_JOBS) - 0.4, -0.6))
    ax.set_xlabel(format_hardware(machine), size=9)
    ax.set_title("Speed-up over the fastest peer", loc="left")
    ax.minorticks_off()
    ax.spines[["top", "right"]].set_visible(False)
    # The same results give the same file, and its text stays searchable.
    with rc_context({"svg.hashsalt": "fastreg", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    if not RESULTS_PATH.exists():
        raise SystemExit("There are no results yet: run `python -m benchmarks --save` first.")
    saved = json.loads(RESULTS_PATH.read_text())
    sections = []
    for area, module in AREAS.items():
        rows = [
            (case, saved["cases"][name])
            for case in module.CASES
            if (name := f"{area}/{case.name}") in saved["cases"]
        ]
        if rows:
            sections += [f"### {module.__doc__.splitlines()[0].rstrip('.')}", format_table(rows)]

    page = DOCS_DIRECTORY / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    before, after = text[: text.index(START_MARKER)], text[text.index(END_MARKER) :]
    parts = [before + START_MARKER, format_introduction(saved["machine"]), *sections, after]
    page.write_text("\n\n".join(parts), encoding="utf-8")
    draw_chart(saved["cases"], saved["machine"], DOCS_DIRECTORY / "speed.svg")


if __name__ == "__main__":
    main()
