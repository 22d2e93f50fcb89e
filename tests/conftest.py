"""Process-wide setup for all tests."""

import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def default_sigint_handler():
    """A shell's background job inherits an ignored SIGINT, so the interruption tests would never stop."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)
