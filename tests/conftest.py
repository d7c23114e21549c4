import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

from compiled_optim.devices import KINDS
from compiled_optim.engine import native
from compiled_optim.engine.storage import tracker
from compiled_optim.graphs.capture.graph import Graph
from compiled_optim.kernels.build_queue import build_queue
from tests.cuda_cases import repeated_cuda_cases

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    # An example may compile a kernel, and no fixture holds state that examples could share.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")

# Parallel workers share the cores: OpenMP threads that wait for a busy one slow every step.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def native_tracker():
    """Steps do not wait for the library, so a test of it must."""
    native.request()
    build_queue.wait([native.key()])
    native.poll()
    assert tracker.library is not None


@pytest.fixture(
    params=[
        pytest.param(False, id="eager"),
        pytest.param(True, id="compiled", marks=pytest.mark.slow),
    ]
)
def tracked(request):
    """A value for `compile`, with the native tracker in place if it is True."""
    if request.param:
        request.getfixturevalue("native_tracker")
    return request.param


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")


@pytest.fixture
def large_from_1024(monkeypatch):
    monkeypatch.setattr(KINDS["cpu"], "large", 1024)


@pytest.fixture
def counts(monkeypatch):
    """How many graphs of `graphed` and `capture_step` have been captured, and replayed."""
    counts = Counter()

    def counting(name, method):
        def counted(*args):
            counts[name] += 1
            return method(*args)

        return counted

    monkeypatch.setattr(Graph, "capture", counting("captures", Graph.capture))
    monkeypatch.setattr(Graph, "replay", counting("replays", Graph.replay))
    return counts


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run every sweep over all its configurations, and every CUDA case",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    config.addinivalue_line("markers", "every_cuda_case: each case tells something new on a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        deselect(config, items, [item for item in items if item.get_closest_marker("exhaustive")])
        deselect(config, items, repeated_cuda_cases(items))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=unwanted)
    unwanted = set(unwanted)
    items[:] = [item for item in items if item not in unwanted]
