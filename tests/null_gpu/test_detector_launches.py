"""What a training step launches outside the tower, and that the leaner forms compute the same."""

import pytest
import torch

from benchmarks.harness.targets import random_target
from tests.models.backbones.test_folding import assert_near, lively
from tests.null_gpu import call
from tests.null_gpu.counters import counting
from tests.null_gpu.shadow import shadowed
from unihead_models import create_model
from unihead_models.parts.inputs import Objects
from unihead_models.parts.transformer.set_loss import set_losses

GPU = torch.device("cuda")
SHAPE = 400, 672


def launches_of_a_step(name, options, hooked=None):
    model = create_model(name, **options).to(GPU).train()
    images = list(torch.rand(2, 3, *SHAPE, device=GPU))
    targets = [random_target(SHAPE, 7, GPU, False) for _ in images]
    calls = []
    if hooked:
        model.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        model.zero_grad()
        with counting() as counts:
            with torch.autocast("cuda", torch.float16):
                losses = model(images, targets)
            torch.stack([*losses.values()]).sum().backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
    return counts.launches.total(), counts.waits.total(), len(calls)


NO_TOWER = {"num_stems": 0, "num_dat": 0, "num_cit": 0, "final_norm": False}


@pytest.mark.parametrize(
    ("name", "options", "most_launches", "most_waits"),
    [("gfl_unihead_r50", NO_TOWER, 1250, 0), ("tsst_r50", {"dropout": 0.0}, 2550, 2)],
)
def test_a_step_stays_within_its_launches(name, options, most_launches, most_waits):
    launches, waits, _ = call(launches_of_a_step, name, options)
    assert launches <= most_launches
    assert waits <= most_waits


@pytest.mark.parametrize(
    "hooked",
    [
        "backbone.body.layer3.0.bn1",
        "encoder.2.attention.value_proj",
        "box_decoder.0.self_attention",
        "class_decoder.0.feed_forward_norm.dropout",
        "predictors.1.regressor.2",
    ],
)
def test_a_hooked_layer_is_still_called(hooked):
    assert call(launches_of_a_step, "tsst_r18", {"num_shared": 1, "num_split": 1}, hooked)[2] == 2


def compare_backbones():
    backbone, pixels = lively("r18").double(), torch.rand(2, 3, 33, 40).double()

    def gradients(run, pixels):
        trained = [x for x in backbone.parameters() if x.requires_grad]
        found = torch.autograd.grad(sum(x.square().sum() for x in run(pixels)), trained)
        return [x.cpu() for x in found]

    expected = gradients(backbone.body, pixels)
    with shadowed():
        assert_near(gradients(backbone.to(GPU), pixels.to(GPU)), expected, 1e-10)


def test_weights_that_are_folded_together_get_the_same_gradients():
    call(compare_backbones)


def compare_set_losses():
    targets = [random_target((1, 1), count, torch.device("cpu"), False) for count in (9, 0, 4)]
    logits, boxes = torch.randn(1, 3, 3000, 80), torch.rand(1, 3, 3000, 4)
    expected = set_losses(logits, boxes, Objects.pack(targets, 80, logits.device))
    with shadowed():
        found = set_losses(logits.to(GPU), boxes.to(GPU), Objects.pack(targets, 80, GPU))
        torch.testing.assert_close({name: x.cpu() for name, x in found.items()}, expected)


def test_matching_from_shortlists_gives_the_same_losses():
    call(compare_set_losses)
