"""Losses against torchvision's, or their definitions."""

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from unihead_models.parts import losses


def assert_same_loss(ours, expected, inputs):
    torch.testing.assert_close(ours, expected)
    weights = torch.rand_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, weights) for x in (ours, expected)))


@pytest.fixture
def logits():
    return (5 * torch.randn(2, 50, 4, dtype=torch.float64)).clamp(-19, 19).requires_grad_()


def test_focal_loss(logits):
    labels, positive = torch.randint(4, (2, 50)), torch.rand(2, 50) < 0.5
    targets = (F.one_hot(labels, 4) * positive[..., None]).double()
    expected = sigmoid_focal_loss(logits, targets).sum(-1)
    assert_same_loss(losses.focal_loss(logits, labels, positive), expected, logits)


def test_quality_focal_loss(logits):
    labels, quality = torch.randint(4, (2, 50)), torch.randn(2, 50).double().clamp(0, 1)
    targets = F.one_hot(labels, 4) * quality[..., None]
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    expected = (entropy * (logits.sigmoid() - targets) ** 2).sum(-1)
    assert_same_loss(losses.quality_focal_loss(logits, labels, quality), expected, logits)


def test_giou_loss():
    boxes, targets = (100 * torch.rand(2, 80, 2, 2).double()).sort(2).values.flatten(2)
    expected = generalized_box_iou_loss(boxes.requires_grad_(), targets, eps=0)
    assert_same_loss(losses.giou_loss(boxes, targets), expected, boxes)


@pytest.mark.parametrize(
    ("target", "weights"),
    [
        (2.25, {2: 0.75, 3: 0.25}),
        (-3.0, {0: 1.0}),
        (16.0, {15: 0.1, 16: 0.9}),
        (99.0, {15: 0.1, 16: 0.9}),
    ],
)
def test_distribution_focal_loss_clamps_its_target(target, weights):
    logits = torch.randn(17)
    expected = -sum(weight * logits.log_softmax(0)[index] for index, weight in weights.items())
    ours = losses.distribution_focal_loss(logits, torch.tensor(target))
    torch.testing.assert_close(ours, expected)
