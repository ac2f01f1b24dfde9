from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch
from torchvision.ops import masks_to_boxes

from tests.models.samples import write_coco
from unihead_models.data import load_dataset
from unihead_models.data.loading import SimilarShapeSampler, training_loader
from unihead_models.data.transforms import Augmentation
from unihead_models.data.variation import Variation

CPU = torch.device("cpu")


@pytest.fixture
def dataset(tmp_path):
    return load_dataset(write_coco(tmp_path), "train")


def changed(dataset, variation, plain):
    sample = dataset.pixels(1), partial(dataset.target, 1)
    return [variation(sample, lambda: sample, plain, Random(seed)) for seed in range(20)]


@pytest.mark.parametrize("strength", ["standard", "strong"])
def test_boxes_and_masks_follow_the_pixels(dataset, strength):
    results = changed(dataset, Variation.of(strength, 30), Augmentation((96, 128)))
    for image, target in results:
        assert image.shape == (3, 96, 128)
        edges = masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1])
        torch.testing.assert_close(target["boxes"], edges, atol=1.01, rtol=0)
        green = image[1].int() - image[0] > 20
        assert all(green[mask.bool()].float().mean() > 0.9 for mask in target["masks"])
    assert max(len(target["boxes"]) for _, target in results) > 1


@pytest.mark.parametrize("flip", [True, False])
def test_nothing_is_mirrored_without_flip(dataset, flip):
    unmoved = replace(Variation.of("strong", 30), zoom=1, mosaic=0)
    results = changed(dataset, unmoved, Augmentation((48, 64), flip=flip))
    assert {int(target["boxes"][0, 0]) for _, target in results} == ({8, 24} if flip else {8})


def test_workers_change_nothing_and_the_last_epochs_are_plain(dataset):
    sampler = SimilarShapeSampler(dataset.sizes, 2, seed=0)
    variation, plain = Variation.of("strong", 6), Augmentation((48, 64))
    loader = training_loader(dataset, plain, sampler, 1, CPU, variation)
    for epoch, sizes_change in ((4, True), (5, False)):
        sampler.set_epoch(epoch)
        alone, forked = list(training_loader(dataset, plain, sampler, 0, CPU, variation)), [*loader]
        torch.testing.assert_close([b[:3] for b in alone], [b[:3] for b in forked], atol=0, rtol=0)
        boxes = torch.cat([target["boxes"] for batch in forked for target in batch.targets])
        heights = set((boxes[:, 3] - boxes[:, 1]).tolist())
        assert (heights != {18, 20, 24, 26, 28, 34}) == sizes_change
