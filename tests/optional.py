"""Libraries that only tests use, and that fail on import until they follow a new scikit-learn."""

import pytest


def imported(name: str):
    """The module, or else the test is skipped. On the pinned versions, all of them import."""
    return pytest.importorskip(name, exc_type=ImportError)
