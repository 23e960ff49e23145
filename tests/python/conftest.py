"""Keeps the tests' compiled models out of the user's cache."""

import os
import tempfile

import pytest


def pytest_configure(config):
    if "KILN" not in os.environ:
        raise pytest.UsageError("set KILN to the binary, or run scripts/test python")
    cache = tempfile.TemporaryDirectory(prefix="kiln-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("KILN_CACHE", cache.name)
