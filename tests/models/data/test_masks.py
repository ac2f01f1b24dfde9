import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unihead_models.data.masks import encode_mask, to_rle


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 1e-4, 0.01, 0.5, 1]))
def test_whatever_pycocotools_compresses_is_read_back(width, height, density):
    rle = encode_mask(np.random.default_rng(width).random((height, width)) < density)
    assert to_rle(rle, (width, height)) == rle
