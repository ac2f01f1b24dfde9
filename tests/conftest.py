"""Lets one test body serve every backend."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends import BACKENDS, activate
from unihead_ops._core.operator import forget_routes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("UNIHEAD_TEST_EXAMPLES", 20)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _from_a_clean_slate():
    torch.manual_seed(0)
    forget_routes()


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend in turn, in force. Put the test's tensors on `backend.device`."""
    with activate(request.param) as active:
        yield active


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def device_backend(request):
    """As `backend`, with only the best CPU instruction set, for tests of the launch code."""
    with activate(request.param) as active:
        yield active
