import pytest

import unihead_ops


@pytest.fixture(scope="session")
def mmcv_ops():
    """`mmcv.ops`, on our stand-in for its compiled extension."""
    unihead_ops.compat.mmcv.install()
    import mmcv.ops

    return mmcv.ops
