import pytest
import torchvision

import unihead_ops


@pytest.fixture(scope="session")
def mmcv_ops():
    """`mmcv.ops`, on our stand-in for its compiled extension."""
    unihead_ops.compat.mmcv.install()
    import mmcv.ops

    return mmcv.ops


@pytest.fixture
def _restore_torchvision(monkeypatch):
    """Undoes `compat.torchvision.install()` after the test."""
    for module in (torchvision.ops, torchvision.ops.deform_conv):
        monkeypatch.setattr(module, "deform_conv2d", module.deform_conv2d)
