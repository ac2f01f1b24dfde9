"""The batched, windowed assigners against plain loops over every object and candidate."""

import math

import pytest
import torch
from torchvision.ops import box_iou

from unihead_models.parts import assigners, inputs
from unihead_models.parts.anchors import STRIDES, AnchorShapes, Grid
from unihead_models.parts.inputs import Objects

NINE_ANCHORS = AnchorShapes((4.0, 5.0, 6.0), (0.5, 1.0, 2.0))
IGNORED, NEGATIVE = -2, -1


class Scene:
    """Images of different sizes, with crowded objects. An object's label is its number."""

    def __init__(self, seed, offset=0.0):
        torch.manual_seed(seed)
        extents = torch.randint(8, 700 if seed % 2 else 100, (3, 2))
        self.covered = (extents / 32).ceil() * 32
        width, height = self.covered.amax(0).tolist()
        levels = [torch.empty(0, 0, math.ceil(height / s), math.ceil(width / s)) for s in STRIDES]
        self.grid = Grid(levels, extents, offset)
        self.boxes = []
        for extent, count in zip(extents, (25, 0, 3), strict=True):
            corners = torch.rand(count, 2, 2).sort(1).values * extent
            self.boxes.append(corners.flatten(1))
        targets = [{"boxes": boxes, "labels": torch.arange(len(boxes))} for boxes in self.boxes]
        self.objects = Objects.pack(targets, 25, extents.device)
        self.strides = self.grid.strides[:, 0]

    def valid(self, image):
        return (self.grid.points < self.covered[image]).all(-1)

    def check(self, assigned, oracle):
        owners = assigned.labels.where(assigned.positive, NEGATIVE).where(assigned.scored, IGNORED)
        for image, boxes in enumerate(self.boxes):
            assert torch.equal(owners[image], oracle(image, boxes))
        expected = [boxes[own[own >= 0]] for boxes, own in zip(self.boxes, owners, strict=True)]
        assert torch.equal(assigned.positives().boxes, torch.cat(expected))
        assert assigned.positive.any()


def distances(box, points):
    return torch.cat([points - box[:2], box[2:] - points], -1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("pairs", [1, inputs.PAIRS_PER_CHUNK])
def test_max_iou(seed, pairs, monkeypatch):
    monkeypatch.setattr(inputs, "PAIRS_PER_CHUNK", pairs)
    scene = Scene(seed)
    anchors = scene.grid.anchors(NINE_ANCHORS)

    def oracle(image, boxes):
        valid = scene.valid(image).repeat_interleave(9)
        owner = torch.full((len(anchors),), NEGATIVE)
        if len(boxes):
            iou = box_iou(boxes, anchors) * valid
            best, index = iou.max(0)
            owner = index.where(best >= 0.5, IGNORED).where(best >= 0.4, NEGATIVE)
            for number, row in enumerate(iou):
                owner[row == row.max()] = number
        return owner.where(valid, IGNORED)

    valid = scene.grid.valid().repeat_interleave(9, 1)
    scene.check(assigners.assign_max_iou(anchors, valid, scene.objects), oracle)


def test_an_object_that_touches_no_candidate_takes_none():
    target = {"boxes": torch.tensor([[50.0, 50, 52, 52]]), "labels": torch.tensor([0])}
    objects = Objects.pack([target], 1, torch.device("cpu"))
    candidates = torch.tensor([[0.0, 0, 9, 9], [9, 9, 20, 20]])
    assigned = assigners.assign_max_iou(candidates, torch.ones(1, 2, dtype=torch.bool), objects)
    assert not assigned.positive.any()


@pytest.mark.parametrize("seed", range(6))
def test_atss(seed):
    scene = Scene(seed)
    anchors, points = scene.grid.anchors(AnchorShapes()), scene.grid.points

    def oracle(image, boxes):
        valid = scene.valid(image)
        owner, best = torch.where(valid, NEGATIVE, IGNORED), torch.zeros(len(points))
        for number, box in enumerate(boxes):
            by_distance = (points - (box[:2] + box[2:]) / 2).norm(dim=-1).argsort()
            near = torch.cat(
                [by_distance[(valid & (scene.strides == s))[by_distance]][:9] for s in STRIDES]
            )
            iou = box_iou(box[None], anchors[near])[0]
            wins = (iou >= iou.mean() + iou.std()) & (iou > best[near])
            wins &= distances(box, points[near]).amin(-1) > 0.01
            owner[near[wins]], best[near[wins]] = number, iou[wins]
        return owner

    scene.check(assigners.assign_atss(anchors, scene.grid, scene.objects), oracle)


@pytest.mark.parametrize("seed", range(6))
def test_fcos(seed):
    scene = Scene(seed, offset=0.5)
    points, strides = scene.grid.points, scene.strides
    low, high = (4 * strides).where(strides > 8, 0), (8 * strides).where(strides < 128, math.inf)

    def oracle(image, boxes):
        owner = torch.full((len(points),), NEGATIVE)
        for number in (boxes[:, 2:] - boxes[:, :2]).prod(-1).argsort(descending=True):
            box = boxes[number]
            nearest, farthest = distances(box, points).aminmax(dim=-1)
            central = (points - (box[:2] + box[2:]) / 2).abs().amax(-1) < 1.5 * strides
            owner[central & (nearest > 0) & (low <= farthest) & (farthest <= high)] = number
        return owner

    scene.check(assigners.assign_fcos(scene.grid, scene.objects), oracle)


@pytest.mark.parametrize("seed", range(6))
def test_nearest_cell(seed):
    scene = Scene(seed)
    points = scene.grid.points

    def oracle(image, boxes):
        valid = scene.valid(image)
        owner, best = torch.where(valid, NEGATIVE, IGNORED), torch.full((len(points),), math.inf)
        for number, box in enumerate(boxes):
            size = box[2:] - box[:2]
            level = min(max(math.floor(math.log2(size.prod().sqrt() / 4)), 3), 7)
            distance = ((points - (box[:2] + box[2:]) / 2) / size).double().norm(dim=-1)
            nearest, cell = distance.where(valid & (scene.strides == 2**level), math.inf).min(0)
            if nearest < best[cell]:
                owner[cell], best[cell] = number, nearest
        return owner

    scene.check(assigners.assign_nearest_cell(scene.grid, scene.objects), oracle)


def test_chunks_bound_the_pairs_and_cover_every_object():
    target = {"boxes": torch.tensor([[0.0, 0, 1, 1]]).repeat(999, 1)}
    objects = Objects.pack([target | {"labels": torch.zeros(999).long()}] * 4, 1, "cpu")
    widths = [objects.labels[:, chunk].shape[1] for chunk in objects.chunks(200_000)]
    assert sum(widths) == 999
    assert 4 * max(widths) * 200_000 <= inputs.PAIRS_PER_CHUNK
