"""The device that the tests run on, which `pytest --device` chooses."""

import os

import pytest

# An environment variable, so that the processes that tests start get the same device.
VARIABLE = "BURNISH_TEST_DEVICE"


def current():
    return os.environ.get(VARIABLE, "cpu")


def use_cpu():
    return current() == "cpu"


def cpu_only(reason):
    """Marks a test that cannot run on a GPU, in a file whose other tests can."""
    return pytest.mark.skipif(not use_cpu(), reason=f"CPU only: {reason}")
