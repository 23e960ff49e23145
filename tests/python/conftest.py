"""The environment of all tests."""

import os
import tempfile

import pytest


def pytest_configure(config):
    if "KILN" not in os.environ:
        raise pytest.UsageError("set KILN to the binary, or run scripts/test python")
    # The tests' compiled models stay out of the user's cache.
    cache = tempfile.TemporaryDirectory(prefix="kiln-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("KILN_CACHE", cache.name)
    # For small models, lavapipe takes longer to optimise a shader than to run it as it is.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
