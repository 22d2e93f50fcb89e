"""The public results have type annotations that a type checker can use."""

import inspect
from annotationlib import Format, get_annotations
from typing import Any

import pytest

import fastreg as fr
from fastreg._results.cached_property import cached_readonly, cached_readonly_no_warnings


def list_untyped_members(cls):
    """The public members whose type is missing or is `Any`, alone or in a union."""
    untyped_names = []
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_"):
            function = inspect.unwrap(member.fget if isinstance(member, property) else member)
            # As strings, the annotations import no optional library.
            annotation = get_annotations(function, format=Format.STRING).get("return", "Any")
            if {"Any", "typing.Any"} & set(annotation.split(" | ")):
                untyped_names.append(name)
    return untyped_names


@pytest.mark.parametrize("cls", [fr.Fit, fr.GroupedFits, fr.RollingFits, fr.ScanResult])
def test_no_public_attribute_or_return_value_is_any(cls):
    assert list_untyped_members(cls) == []


def test_any_is_detected_through_every_decorator():
    class Result:
        @cached_readonly
        def cached(self) -> Any: ...

        @cached_readonly_no_warnings
        def cached_union(self) -> Any | None: ...

        @property
        def unannotated(self): ...

        def method(self) -> Any: ...

        @cached_readonly_no_warnings
        def typed(self) -> float: ...

    assert list_untyped_members(Result) == ["cached", "cached_union", "method", "unannotated"]
