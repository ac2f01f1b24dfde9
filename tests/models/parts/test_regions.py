"""The R-CNNs' steps that work in chunks, against torchvision's own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import box_iou

from unihead_models import create_model
from unihead_models.parts import inputs
from unihead_models.parts.regions import ChunkedMatcher, LazyMasks


def random_boxes(count, side):
    corners = torch.randint(side - 24, (count, 2))
    return torch.cat([corners, corners + 4 * torch.randint(1, 7, (count, 2))], 1).float()


def crowd(count, side):
    masks = (torch.rand(count, side, side) < 0.5).byte()
    return {"boxes": random_boxes(count, side), "labels": torch.arange(count) % 2, "masks": masks}


def few_regions(name):
    model = create_model(name, 2)
    model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
    return model


def test_matches_are_torchvisions(monkeypatch):
    monkeypatch.setattr(inputs, "PAIRS_PER_CHUNK", 16 * 3000 * 7)
    objects, anchors = random_boxes(40, 64).repeat(2, 1), random_boxes(3000, 64)  # with ties
    expected = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, anchors))
    assert {-2, -1, 0, 39} < set(expected.tolist())
    assert torch.equal(ChunkedMatcher(0.7, 0.3)((objects, anchors)), expected)


@torch.no_grad()
def test_the_second_stages_losses_are_torchvisions(monkeypatch):
    monkeypatch.setattr(inputs, "PAIRS_PER_CHUNK", 16 * 64 * 64 * 3)
    model, images = few_regions("mask_rcnn_r18"), [torch.rand(3, 64, 64)] * 2
    targets = [crowd(9, 64), crowd(0, 64)]
    torch.manual_seed(0)
    ours = model(images, targets)
    torch.manual_seed(0)
    batch, shifted = model.pack(images), [t | {"labels": t["labels"] + 1} for t in targets]
    levels, proposals, expected = model._propose(batch, shifted)
    expected |= model.roi_heads(levels, proposals, batch.sizes, shifted)[1]
    torch.testing.assert_close(ours, expected)


def test_lazy_masks_are_torchvisions():
    small, boxes = torch.rand(3, 1, 28, 28), random_boxes(3, 40)
    expected = paste_masks_in_image(small, boxes, (40, 50))
    assert torch.equal(LazyMasks(small, boxes, (40, 50)).all(), expected)


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            made = [x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.bytes = max([self.bytes, *made])
        return result


@pytest.mark.parametrize("name", ["faster_rcnn_r18", "mask_rcnn_r18"])
@torch.no_grad()
def test_memory_does_not_follow_objects_times_pixels(name):
    model, largest = few_regions(name), []
    for target in (crowd(1, 256), crowd(300, 256)):
        with LargestTensor() as seen:
            model([torch.rand(3, 256, 256)], [target])
        largest.append(seen.bytes)
    assert largest[1] < 2 * largest[0]  # A table of objects by anchors is 5 times as large.
