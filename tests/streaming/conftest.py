"""Fixtures for the streaming tests."""

import pytest

from fastreg._streaming import local_stream


@pytest.fixture(autouse=True)
def disable_chunk_coalescing(request, monkeypatch):
    """The tests' chunks are all short, so coalescing would leave one chunk and no merge would be tested."""
    if not request.module.__name__.endswith("test_chunk_coalescing"):
        monkeypatch.setattr(local_stream, "coalesce_short_chunks", iter)
