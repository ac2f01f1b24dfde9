from functools import partial
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import masks_to_boxes

from tests.models.samples import write_coco
from unihead_models.data import load_dataset
from unihead_models.data.loading import SimilarShapeSampler, training_loader
from unihead_models.data.transforms import Augmentation, resize_image

CPU = torch.device("cpu")


def batches(sampler):
    return [[index for index, *_ in draws] for draws in sampler]


@given(st.integers(1, 60), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_processes_and_passes_share_out_the_same_batches(images, each, passes, world_size):
    sizes = np.random.default_rng(images).integers(20, 99, (images, 2))
    batch_size = each * passes * world_size
    whole = batches(SimilarShapeSampler(sizes, batch_size, seed=3))
    assert {index for batch in whole for index in batch} == set(range(images))
    shares = [
        batches(
            SimilarShapeSampler(
                sizes, batch_size, seed=3, passes=passes, rank=r, world_size=world_size
            )
        )
        for r in range(world_size)
    ]
    together = np.array(shares).swapaxes(0, 1).reshape(-1, batch_size)
    assert together.tolist() == whole


def test_batches_hold_similar_shapes_and_change_with_the_epoch():
    sizes = np.array([(640, 480), (480, 640), (1000, 300), (630, 480)] * 8)
    sampler = SimilarShapeSampler(sizes, 4, seed=0)
    first = batches(sampler)
    assert all(np.ptp(sizes[batch, 0] / sizes[batch, 1]) < 0.05 for batch in first)
    sampler.set_epoch(1)
    assert batches(sampler) != first


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((480, 640), (240, 320)),
        ((640, 480), (320, 240)),
        ((100, 1000), (32, 320)),
        ((1, 999), (1, 320)),
    ],
)
def test_resizing_fits_both_limits(size, expected):
    assert resize_image(torch.zeros(3, *size, dtype=torch.uint8), 240, 320).shape[1:] == expected


@pytest.mark.parametrize(
    ("scaling", "low", "high"), [("fixed", 100, 100), ("multiscale", 60, 120), ("crop", 60, 100)]
)
def test_boxes_and_masks_follow_the_pixels(tmp_path, scaling, low, high):
    dataset = load_dataset(write_coco(tmp_path), "train")
    augment, centres = Augmentation((100, 200), scaling), []
    for seed in range(20):
        image, target = augment(dataset.pixels(1), partial(dataset.target, 1), Random(seed))
        assert low <= min(image.shape[1:]) <= high
        painted = masks_to_boxes(image[1:2] > 135) + torch.tensor([0, 0, 1, 1])
        torch.testing.assert_close(target["boxes"], painted, atol=1.5, rtol=0)
        assert (target["masks"][0] != (image[1] > 135)).float().mean() < 0.04
        centres.append(target["boxes"][0, ::2].mean() / image.shape[2])
    assert min(centres) < 0.45 < 0.55 < max(centres)  # Some were flipped, and some not.


def test_workers_change_nothing_and_report_bad_images_plainly(tmp_path):
    dataset = load_dataset(write_coco(tmp_path), "train")
    (tmp_path / "train" / "im3.png").write_bytes(b"")
    sampler = SimilarShapeSampler(dataset.sizes, 1, seed=0)
    augment = Augmentation((40, 80), "multiscale")
    alone, forked = (list(training_loader(dataset, augment, sampler, n, CPU)) for n in (0, 1))
    torch.testing.assert_close([b[:3] for b in alone], [b[:3] for b in forked], atol=0, rtol=0)
    (problem,) = [batch.problem for batch in forked if batch.problem]
    assert problem.startswith(str(tmp_path / "train" / "im3.png"))
