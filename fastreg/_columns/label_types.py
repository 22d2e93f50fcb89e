"""Comparison of labels whose type differs between chunks, or between a fit and its new rows."""

import datetime as dt
from collections.abc import Collection, Hashable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from fastreg._columns.exact_numbers import EXACT_INTEGER_LIMIT

_FLOAT_TYPES = (float, np.floating)
# Subclasses come first: a datetime is also a date, and a timedelta64 is also a Number.
_KIND_BY_TYPE: tuple[tuple[Any, str], ...] = (
    (str, "text"),
    (bytes, "bytes"),
    ((dt.datetime, np.datetime64), "datetimes without a time zone"),
    (dt.date, "dates"),
    ((dt.timedelta, np.timedelta64), "durations"),
    ((Number, np.bool_), "numbers"),
)


def get_label_kind(label: Any) -> str:
    """The name of the group of types that can equal `label`."""
    if isinstance(label, tuple):
        return f"tuples of ({', '.join(map(get_label_kind, label))})"
    if isinstance(label, dt.datetime) and label.tzinfo is not None:
        return "datetimes with a time zone"
    kinds = (kind for types, kind in _KIND_BY_TYPE if isinstance(label, types))
    return next(kinds, f"{type(label).__name__} objects")


class LabelTypes(NamedTuple):
    """One example of each kind in a set of labels, and of an exact number and a float beyond 2^53 or None."""

    example_by_kind: dict[str, Any]
    large_exact_number: Any = None
    large_float: Any = None

    def merge(self, other: LabelTypes, argument_name: str) -> LabelTypes:
        """The types of the labels of two chunks. Raises ValueError if equal values might not be equal labels."""
        for first, second in ((self, other), (other, self)):
            examples, other_examples = first.example_by_kind, second.example_by_kind
            if other_examples and (kinds := examples.keys() - other_examples.keys()):
                kind, other_kind = min(kinds), min(other_examples)
                raise ValueError(
                    f"{argument_name} holds {kind} such as {examples[kind]!r} in one chunk, and {other_kind} "
                    f"such as {other_examples[other_kind]!r} in another; give it the same type in every "
                    "chunk, for example with dtype= in read_csv"
                )
            first.check_not_rounded(second, argument_name)
        return LabelTypes(
            self.example_by_kind or other.example_by_kind,
            self.large_exact_number or other.large_exact_number,
            self.large_float or other.large_float,
        )

    def check_not_rounded(self, other: LabelTypes, argument_name: str) -> None:
        """Raise ValueError if these labels may be rounded copies of the exact numbers in `other`."""
        if self.large_float and other.large_exact_number:
            raise ValueError(
                f"{argument_name} holds both exact numbers such as {other.large_exact_number!r} and floats such "
                f"as {self.large_float!r}, which have lost their last digits; use an integer type throughout, "
                "such as Int64 if values are missing"
            )


def find_label_types(labels: Collection[Any]) -> LabelTypes:
    example_by_type = dict(zip(map(type, labels), labels, strict=True))
    # The kind of a tuple or a datetime depends on its value.
    has_variable_kinds = any(issubclass(label_type, tuple | dt.datetime) for label_type in example_by_type)
    examples = labels if has_variable_kinds else example_by_type.values()
    number_types = {t for t, label in example_by_type.items() if get_label_kind(label) == "numbers"}
    float_types = {number_type for number_type in number_types if issubclass(number_type, _FLOAT_TYPES)}
    return LabelTypes(
        {get_label_kind(label): label for label in examples},
        _find_large_number(labels, number_types - float_types),
        _find_large_number(labels, float_types),
    )


def check_chunk_labels(argument_name: str, first: Collection[Any], second: Collection[Any]) -> None:
    """Raise ValueError if the types of the labels of two chunks could make one value count as two."""
    find_label_types(first).merge(find_label_types(second), argument_name)
    check_label_precision(argument_name, {*first, *second})


def check_label_precision(argument_name: str, labels: Collection[Any]) -> None:
    """Raise ValueError if one of the distinct `labels` of all chunks may be a rounded copy of another."""
    label_types = set(map(type, labels))
    if not any(issubclass(label_type, _FLOAT_TYPES) for label_type in label_types):
        return
    label_by_key: dict[Hashable, Any] = {}
    for label in labels:
        if type(label) in (int, float) and not label % 1:
            continue  # `LabelTypes` covers whole numbers.
        other = label_by_key.setdefault(_get_comparison_key(label), label)
        if other is not label and (isinstance(label, _FLOAT_TYPES) or isinstance(other, _FLOAT_TYPES)):
            raise ValueError(
                f"{argument_name} holds both {other!r} and {label!r}, which differ only in the precision of "
                "their types; give it the same type in every chunk"
            )


def match_labels(argument_name: str, labels: Sequence[Any], levels: Sequence[Any]) -> list[int]:
    """The index in `levels` of the value that each of `labels` represents in another type, or -1.

    None of `labels` equals a level. Raises ValueError if a label could be a rounded copy of several levels.
    """
    if all(isinstance(label, str | bytes) for label in labels):
        return [-1] * len(labels)
    indices_by_key: dict[Hashable, list[int]] = {}
    for index, level in enumerate(levels):
        indices_by_key.setdefault(_get_comparison_key(level), []).append(index)
    matches = []
    for label in labels:
        indices = [
            index
            for index in indices_by_key.get(_get_comparison_key(label), ())
            # Two exact numbers that round to the same float are different labels.
            if get_label_kind(label) != "numbers"
            or isinstance(label, _FLOAT_TYPES)
            or isinstance(levels[index], _FLOAT_TYPES)
        ]
        if len(indices) > 1:
            raise ValueError(
                f"{argument_name} holds {label!r}, which could be the level {levels[indices[0]]!r} or "
                f"{levels[indices[1]]!r}; give it the type that it had in the fit"
            )
        matches.append(indices[0] if indices else -1)
    return matches


def _find_large_number(labels: Collection[Any], label_types: set[type]) -> Any:
    numbers = (label for label in labels if type(label) in label_types) if label_types else ()
    return next((number for number in numbers if EXACT_INTEGER_LIMIT <= abs(number) < np.inf), None)


def _get_comparison_key(label: Any) -> Hashable:
    """A key that is the same for each representation of a value, including a rounded one."""
    if isinstance(label, tuple):
        return tuple(map(_get_comparison_key, label))
    if isinstance(label, np.datetime64):
        microseconds = label.astype("M8[us]")
        return "naive", microseconds.item(), int((label - microseconds) // np.timedelta64(1, "ns"))
    if isinstance(label, dt.datetime):
        # Python never equates an ambiguous local time with a time in another zone.
        value = label if label.tzinfo is None else label.astimezone(dt.UTC)
        wall_time = dt.datetime.combine(value.date(), value.time())
        return "naive" if label.tzinfo is None else "UTC", wall_time, getattr(label, "nanosecond", 0)
    if get_label_kind(label) != "numbers" or isinstance(label, complex):
        key: Hashable = label
        return key
    number = float(str(label)) if type(label) is int else float(label)
    # A float32 fraction stands for its shortest decimal: 0.10000000149011612 for 0.1.
    is_float32_fraction = np.isfinite(number) and number % 1 and float(np.float32(number)) == number
    return float(str(np.float32(number))) if is_float32_fraction else number
