"""Imports and cimports point only to lower layers, and no modules import each other in a cycle."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import fastreg

PACKAGE = Path(fastreg.__file__).parent
# From the lowest up. The packages of one layer are independent of each other.
LAYERS = [
    ["_utils", "_exceptions"],
    ["_simd", "_model"],
    ["_engine"],
    ["_linalg", "_columns"],
    ["_formula"],
    ["_design"],
    ["_solvers"],
    ["_inference", "_serialization", "_streaming"],
    ["_estimation", "_results"],
    ["_batch", "_gwas"],
    ["_api", "sklearn", "kernels", "cython_api", "plot", "_legacy_pickles"],
    ["__init__"],
]
LAYER_INDEX = {package: index for index, layer in enumerate(LAYERS) for package in layer}
# At any indentation, so that imports inside functions and under TYPE_CHECKING count too.
IMPORT = re.compile(
    r"^ *(?:lazy )?(?:from +(?P<parent>fastreg[\w.]*|\.[\w.]*) +c?import +(?P<names>\([^)]*\)|.*)"
    r"|c?import +(?P<module>fastreg[\w.]*))",
    re.MULTILINE,
)
INCLUDE = re.compile(r'^include "(.+)"', re.MULTILINE)


def get_module_name(path, root):
    return ".".join(path.relative_to(root).with_suffix("").parts)


def read_source(path):
    text = path.read_text(encoding="utf-8")
    return "\n".join([text, *(read_source(path.with_name(name)) for name in INCLUDE.findall(text))])


def build_import_graph(root):
    """The imports of each module. Its .pyx, .pxd, .pyi and included files count as one."""
    paths = [path for path in root.rglob("*") if path.suffix in (".py", ".pyx", ".pxd", ".pyi")]
    graph = {get_module_name(path, root): set() for path in paths}
    for path in paths:
        for match in IMPORT.finditer(read_source(path)):
            parent = match["parent"] or match["module"]
            assert not parent.startswith("."), f"{path} has a relative import"
            for name in re.findall(r"\w+", match["names"] or "__init__"):
                candidates = (f"{parent}.{name}", f"{parent}.{name}.__init__", parent, f"{parent}.__init__")
                modules = (candidate.removeprefix("fastreg.") for candidate in candidates)
                graph[get_module_name(path, root)].add(next(module for module in modules if module in graph))
    return {module: imported - {module} for module, imported in graph.items()}


def find_upward_imports(graph):
    return [
        (module, target)
        for module, imported in graph.items()
        for target in imported
        if (importer := module.partition(".")[0]) != (provider := target.partition(".")[0])
        and LAYER_INDEX[provider] >= LAYER_INDEX[importer]
    ]


def test_imports_point_to_lower_layers():
    graph = build_import_graph(PACKAGE)
    assert "_engine.table" in graph["_solvers.matrix_free.driver"]
    assert find_upward_imports(graph) == []


def test_modules_form_no_cycle():
    graph = build_import_graph(PACKAGE)
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize(
    ("suffix", "statement"),
    [
        (".py", "if TYPE_CHECKING:\n    from fastreg._api.high import name"),
        (".py", "lazy from fastreg._api import high"),
        (".py", "def function():\n    import fastreg._api.high"),
        (".pxd", "from fastreg._api.high cimport (\n    first, second,\n)"),
    ],
)
def test_every_form_of_import_is_detected(tmp_path, suffix, statement):
    for name, text in {
        f"_engine/low{suffix}": statement,
        "_api/high.py": "import fastreg._engine.low",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    graph = build_import_graph(tmp_path)
    assert find_upward_imports(graph) == [("_engine.low", "_api.high")]
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()
