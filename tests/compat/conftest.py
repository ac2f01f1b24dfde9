import pytest
import torchvision

import unihead_ops
from unihead_ops.compat._functions import everywhere


@pytest.fixture(scope="session")
def mmcv_ops():
    """`mmcv.ops`, on our stand-in for its compiled extension."""
    unihead_ops.compat.mmcv.install()
    import mmcv.ops

    return mmcv.ops


@pytest.fixture
def _restore_torchvision(monkeypatch):
    """Undoes `compat.torchvision.install()` after the test."""
    function = torchvision.ops.deform_conv2d
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        monkeypatch.setattr(function, name, getattr(function, name))
    monkeypatch.setattr(function, "__dict__", dict(vars(function)))
    yield
    everywhere._replace.cache_clear()
