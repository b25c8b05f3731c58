"""Every graph and every nest that any test compiles is verified after each pass."""

import gc
import os
import random

import pytest

from opwright.compiler import pipeline
from opwright.dispatch.call import BoundCall
from opwright.ir.nest_verify import verify_nests
from opwright.ir.node import Node
from opwright.ir.verify import verify_graph
from opwright.symbolic.size import unguarded


def _verify(name, ir):
    with unguarded():
        (verify_graph if ir and isinstance(ir[0], Node) else verify_nests)(ir, name)


pipeline.observers.append(_verify)
if not os.environ.get("OPWRIGHT_TEST_FULL"):
    os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")  # Optimising takes most of the driver's time.


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also run the cases that the mark `sampled` leaves out")


def pytest_collection_modifyitems(config, items):
    """Compiling takes most of the time, so a costly test runs a fixed sample of its cases."""
    if config.getoption("--all-cases") or os.environ.get("OPWRIGHT_TEST_FULL") or config.getoption("keyword"):
        return
    cases, left_out = {}, set()
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            cases.setdefault((item.nodeid.partition("[")[0], *mark.args), []).append(item)
    for (name, step), group in cases.items():
        random.Random(name).shuffle(group)
        left_out.update(set(group) - set(group[::step]))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """The imported libraries have millions of objects, and collecting among them took a fifth of the tests' time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def traces(monkeypatch):
    """The name of the op of each trace from now on."""
    found, record = [], BoundCall.record
    monkeypatch.setattr(BoundCall, "record", lambda *args: found.append(args[0].op) or record(*args))
    return found
