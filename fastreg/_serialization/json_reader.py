"""Validated access to the fields of a JSON object from an untrusted file."""

import math
import reprlib
from typing import Any

import numpy as np

from fastreg._utils.array_types import Floats

# Strict JSON has no literal for these, so `json_file.serialize_numbers` writes them as strings.
_NON_FINITE_STRINGS = ("NaN", "-NaN", "Infinity", "-Infinity")
# float64 represents every integer up to this magnitude exactly.
_MAX_EXACT_INTEGER = 2**53
# The range of the 64-bit counters that a count is written from.
_MAX_COUNT = 2**63


class CorruptFileError(ValueError):
    """A saved file is invalid. The message has no subject, because `fastreg.load` prefixes the path."""

    def __str__(self) -> str:
        return f"is corrupt: {super().__str__()}"


class JsonReader:
    """Each `read_*` method checks the type, shape and range of one field, or raises `CorruptFileError`.

    `path` locates the object in its file, for error messages. `arrays` holds the members of an archive.
    """

    def __init__(
        self, values: dict[str, Any], path: str = "", arrays: dict[str, np.ndarray] | None = None
    ) -> None:
        self.values = values
        self._arrays = arrays or {}
        self._prefix = f"{path}." if path else ""

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def check_field(self, is_valid: object, name: str, expected: str) -> None:
        """`expected` describes a valid value of the field `name`."""
        if not is_valid:
            actual = reprlib.repr(self.values[name]) if name in self else "missing"
            raise CorruptFileError(f"field {self._prefix + name!r} is {actual}; expected {expected}")

    def has_value(self, name: str) -> bool:
        """Whether the required, nullable field `name` is not null."""
        self.check_field(name in self, name, "a value or null")
        return self.values[name] is not None

    def read_typed[T](self, name: str, expected_type: type[T]) -> T:
        self.check_field(type(self.values.get(name)) is expected_type, name, f"type {expected_type.__name__}")
        return self.values[name]

    def read_items[T](self, name: str, item_type: type[T]) -> tuple[T, ...]:
        items = tuple(self.read_typed(name, list))
        are_valid = all(type(item) is item_type for item in items)
        self.check_field(are_valid, name, f"items of type {item_type.__name__}")
        return items

    def read_object(self, name: str) -> JsonReader:
        return JsonReader(self.read_typed(name, dict), self._prefix + name, self._arrays)

    def read_objects(self, name: str) -> list[JsonReader]:
        items = self.read_items(name, dict)
        return [
            JsonReader(item, f"{self._prefix}{name}[{index}]", self._arrays)
            for index, item in enumerate(items)
        ]

    def read_choice[T: str](self, name: str, choices: tuple[T, ...]) -> T:
        self.check_field(self.read_typed(name, str) in choices, name, f"one of {choices}")
        return self.values[name]

    def read_count(self, name: str, maximum: int = _MAX_COUNT) -> int:
        count = self.read_typed(name, int)
        self.check_field(0 <= count <= maximum, name, f"an integer from 0 to {maximum}")
        return count

    def read_number(self, name: str, finite: bool = False) -> float:
        return float(self.read_array(name, finite=finite))

    def read_non_negative(self, name: str) -> float:
        value = self.read_number(name)
        self.check_field(0 <= value < math.inf, name, "a finite, non-negative number")
        return value

    def read_array(self, name: str, *shape: int, finite: bool = False) -> Floats:
        """A read-only array of `shape`. A first length of -1 accepts any length."""
        is_stored = type(self.values.get(name)) is dict
        array = (
            self.read_stored_array(name, "f", *shape) if is_stored else self._read_nested_lists(name, shape)
        )
        self.check_field(array.dtype == np.float64, name, "float64 values")
        self.check_field(not finite or np.isfinite(array).all(), name, "finite values")
        return array

    def read_stored_array(self, name: str, dtype_kinds: str, *shape: int) -> np.ndarray:
        """A read-only member of the archive, whose `dtype.kind` is in `dtype_kinds`. -1 accepts any length."""
        array = self._arrays.get(self.read_object(name).read_typed("npy", str))
        self.check_field(array is not None, name, "a member of the archive")
        assert array is not None
        has_shape = array.ndim == len(shape) and all(
            expected in (-1, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        self.check_field(has_shape, name, f"an array of shape {shape}, not {array.shape}")
        self.check_field(array.dtype.kind in dtype_kinds, name, f"a dtype of kind {dtype_kinds!r}")
        return array

    def _read_nested_lists(self, name: str, shape: tuple[int, ...]) -> Floats:
        items: list[Any] = [self.values.get(name)]
        if shape[:1] == (-1,):
            shape = (len(self.read_typed(name, list)), *shape[1:])
        for length in shape:
            has_length = all(type(row) is list and len(row) == length for row in items)
            self.check_field(has_length, name, f"an array of shape {shape}")
            items = [item for row in items for item in row]
        are_numbers = all(type(item) is float or _is_convertible_to_float(item) for item in items)
        self.check_field(are_numbers, name, "numeric values")
        array = np.fromiter(map(float, items), np.float64).reshape(shape)
        array.flags.writeable = False
        return array


def _is_convertible_to_float(item: object) -> bool:
    return item in _NON_FINITE_STRINGS or (type(item) is int and abs(item) <= _MAX_EXACT_INTEGER)
