import pytest

from tests.null_gpu import build


@pytest.fixture(autouse=True)
def _needs_the_null_gpu():
    if reason := build.why_unbuildable():
        pytest.skip(reason)
