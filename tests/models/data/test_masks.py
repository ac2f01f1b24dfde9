import tracemalloc

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models.samples import write_labels, write_pixels
from unihead_models.data import load_dataset
from unihead_models.data.masks import decode_mask, encode_mask, to_rle


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 1e-4, 0.01, 0.5, 1]))
def test_whatever_pycocotools_compresses_is_read_back(width, height, density):
    rle = encode_mask(np.random.default_rng(width).random((height, width)) < density)
    assert to_rle(rle, (width, height)) == rle


@given(*[st.integers(1, 40)] * 2, *[st.sampled_from([1, 4, 16, 64])] * 2, st.floats(0, 1))
def test_decoding_to_a_size_equals_resizing(width, height, new_width, new_height, density):
    mask = (np.random.default_rng(width).random((height, width)) < density).astype(np.uint8)
    resized = torch.nn.functional.interpolate(
        torch.from_numpy(mask)[None, None], (new_height, new_width), mode="nearest-exact"
    )
    rle = encode_mask(mask)
    np.testing.assert_array_equal(decode_mask(rle), mask)
    np.testing.assert_array_equal(decode_mask(rle, (new_width, new_height)), resized[0, 0])


def test_masks_cost_what_the_output_needs(tmp_path):
    size, objects = (2000, 1500), [{"bbox": [0, 0, 900, 900]}] * 20
    objects = [found | {"segmentation": [[0, 0, 900, 0, 900, 900]]} for found in objects]
    write_pixels(tmp_path / "a.png", np.zeros(size[::-1], np.uint8))
    dataset = load_dataset(write_labels(tmp_path / "a.json", ["a.png"], objects, size), "all")
    tracemalloc.start()
    target = dataset.target(0, (100, 75))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (target["masks"].shape, target["boxes"][0].tolist()) == ((20, 75, 100), [0, 0, 45, 45])
    assert peak < size[0] * size[1] / 2
