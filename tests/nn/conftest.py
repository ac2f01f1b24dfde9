import pytest

from unihead_ops.nn import _recognition


@pytest.fixture(autouse=True)
def fusing_at_any_size(monkeypatch):
    """The tests' maps are small, and must reach the fused form all the same."""
    monkeypatch.setattr(_recognition, "CPU_FUSES_ONE_LEVEL_FROM_ELEMENTS", 0)
