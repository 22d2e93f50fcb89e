"""The Python worker; `__init__.py` describes the protocol. Runs as a script, on Python 3.14 too."""

import json
import logging
import platform
import sys
import time
import traceback
import warnings
from importlib import import_module, metadata, util
from typing import Any

import numpy as np

REPLY_PREFIX = "@reply "
TABLE_CONSTRUCTORS = {"pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "table"}


def read_array(node: dict[str, Any]) -> np.ndarray:
    array = np.fromfile(node["file"], node["dtype"]).reshape(node["shape"], order=node["order"])
    if not (strides := node["strides"]):
        return array
    byte_count = int(np.dot(np.subtract(array.shape, 1), strides)) + array.itemsize
    strided = np.ndarray(array.shape, array.dtype, np.empty(byte_count, np.uint8), strides=strides)
    strided[...] = array
    return strided


def decode_items(node: dict[str, Any]) -> dict[str, Any]:
    return {name: decode_node(item) for name, item in node["items"].items()}


def decode_node(node: dict[str, Any]) -> Any:
    match node["type"]:
        case "scalar":
            return node["value"]
        case "nonfinite":
            return float(node["value"])
        case "dict":
            return decode_items(node)
        case "list":
            return [decode_node(item) for item in node["items"]]
        case "array":
            return read_array(node)
        case "sparse":
            constructor = getattr(import_module("scipy.sparse"), f"{node['format']}_matrix")
            return constructor(tuple(decode_items(node).values()), shape=node["shape"])
        case "categorical" | "strings" as kind:
            pd = import_module("pandas")
            column = pd.Series(pd.Categorical.from_codes(read_array(node["codes"]), node["levels"]))
            return column if kind == "categorical" else column.astype("str")
        case "table":
            library = node["library"]
            return getattr(import_module(library), TABLE_CONSTRUCTORS[library])(decode_items(node))
    raise ValueError(f"unknown node type {node['type']!r}")


def list_class_names(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__]


class Commands:
    """One method for each command of the protocol."""

    def get_versions(self, libraries: list[str]) -> dict[str, Any]:
        installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions()}
        versions = {name: installed[name] for name in libraries if name in installed}
        return {"interpreter": f"Python {platform.python_version()}", "versions": versions}

    def prepare_call(self, source: str, function: str, arguments: dict[str, Any]) -> dict[str, Any]:
        spec = util.spec_from_file_location("external_peers", source)
        module = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            self.call, self.read_answer = getattr(module, function)(**decode_node(arguments))
        except ModuleNotFoundError as error:
            return {"missing": error.name}
        return {}

    def run_once(self, answer_file: str) -> dict[str, Any]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            start = time.perf_counter()
            result = self.call()
            seconds = time.perf_counter() - start
        np.asarray(self.read_answer(result), float).tofile(answer_file)
        return {"seconds": seconds, "warnings": [list_class_names(warning.category) for warning in caught]}

    def measure_calls(self, min_seconds: float) -> dict[str, Any]:
        durations = []
        with warnings.catch_warnings(action="ignore"):
            deadline = time.perf_counter() + min_seconds
            while (start := time.perf_counter()) < deadline or not durations:
                self.call()
                durations.append(time.perf_counter() - start)
        return {"seconds": durations}


def main() -> None:
    logging.disable(logging.INFO)  # some peers log every call, which would add to their time
    reply_stream, sys.stdout = sys.stdout, sys.stderr
    commands = Commands()
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = getattr(commands, request.pop("command"))(**request)
        except Exception as error:
            reply = {"error": traceback.format_exc(limit=-3), "classes": list_class_names(type(error))}
        # The first newline ends any line that native code left incomplete.
        print(f"\n{REPLY_PREFIX}{json.dumps(reply)}", file=reply_stream, flush=True)


if __name__ == "__main__":
    main()
