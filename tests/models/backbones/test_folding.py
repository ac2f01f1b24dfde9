"""A ResNet with folded BatchNorm, against timm's own layers."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.profiler import profile

from unihead_models.backbones import folding, resnet
from unihead_models.backbones.base import BackboneOptions, Freezing
from unihead_models.backbones.catalog import create_backbone
from unihead_models.parts.layers import prepare_convolutions
from unihead_ops import use_backend


@pytest.fixture(autouse=True)
def _folding_even_tiny_maps(monkeypatch):
    monkeypatch.setattr(resnet, "CPU_WEIGHTS_PER_OUTPUT", torch.inf)
    monkeypatch.setattr(
        folding, "RECYCLES_FROM_BYTES", 20_000
    )  # The first stages, and not the last.


def lively(name, freezing=None, **options):
    """A backbone in which no norm is near the identity, or zero."""
    backbone = create_backbone(
        name, (4, 8, 16, 32), freezing or Freezing(), BackboneOptions(**options)
    )
    prepare_convolutions(backbone)
    for norm in backbone.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for positive in (norm.weight, norm.running_var):
                nn.init.uniform_(positive, 0.5, 1.5)
            for shift in (norm.bias, norm.running_mean):
                nn.init.normal_(shift, std=0.3)
    return backbone


def assert_near(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@torch.no_grad()
def assert_like_timm(backbone, pixels=None):
    pixels = torch.rand(1, 3, 40, 33) if pixels is None else pixels
    assert_near(backbone(pixels), backbone.body(pixels))


def operators_of(backbone):
    with torch.no_grad(), profile() as recorded:
        backbone(torch.rand(1, 3, 32, 32))
    return [event.name for event in recorded.events()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("r18", {}),
        ("resnet26", {"caffe_style": True}),
        ("resnext50_32x4d", {}),
        ("resnet14t", {}),  # A deep stem, and pooling in the shortcuts.
        ("seresnet18", {}),
        ("resnetblur18", {}),
    ],
)
def test_inference_agrees(name, options):
    backbone = lively(name, **options).eval()
    for shape in ((2, 3, 45, 70), (1, 3, 18, 17)):
        for layout in (torch.contiguous_format, torch.channels_last):
            assert_like_timm(backbone, torch.rand(shape).contiguous(memory_format=layout))


@pytest.mark.parametrize("freezing", [Freezing(), Freezing(False, norm_affine=True)])
def test_gradients_agree(freezing):
    backbone = lively("r18", freezing).double()
    pixels = torch.rand(2, 3, 33, 20, dtype=torch.float64)
    trained = [x for x in backbone.parameters() if x.requires_grad]
    found, expected = (
        torch.autograd.grad(sum(x.square().sum() for x in run(pixels)), trained)
        for run in (backbone, backbone.body)
    )
    assert_near(found, expected, 1e-10)


def test_only_frozen_norms_are_folded_and_never_by_the_eager_backend():
    backbone = lively("r18", freeze_backbone=False)
    with use_backend("eager"):
        assert operators_of(backbone.eval()).count("aten::batch_norm") == 20
    assert "aten::batch_norm" not in operators_of(backbone.eval())
    backbone.body.layer2[0].bn1.train()
    backbone.body.layer2[0].bn1.track_running_stats = False
    assert operators_of(backbone).count("aten::batch_norm") == 5


def test_a_cpu_does_not_fold_stages_whose_weights_dwarf_their_maps(monkeypatch):
    monkeypatch.undo()
    assert operators_of(lively("r18").eval()).count("aten::batch_norm") == 19


def test_weights_take_effect_however_they_are_changed():
    backbone = lively("r18").eval()
    assert_like_timm(backbone)
    for tensor in backbone.state_dict().values():
        if tensor.is_floating_point():
            tensor.numpy()[...] *= 1.1  # Which no version counter sees.
    assert_like_timm(backbone)
    backbone.load_state_dict(lively("r18").state_dict(), assign=True)
    assert_like_timm(backbone)


CHANGES = {
    "a hook": lambda x: x.conv1.register_forward_hook(lambda *call: 2 * call[2]),
    "a second pre-hook": lambda x: x.conv1.register_forward_pre_hook(lambda _, y: 2 * y[0]),
    "a block's hook": lambda x: x.register_forward_hook(lambda *call: 2 * call[2]),
    "pruning": lambda x: prune.custom_from_mask(x.conv2, "weight", x.conv2.weight > 0),
    "an activation": lambda x: setattr(x, "act2", nn.SiLU()),
    "a norm": lambda x: setattr(x, "bn1", nn.GroupNorm(2, 128)),
    "an epsilon": lambda x: setattr(x.bn2, "eps", 0.5),
    "a bias": lambda x: setattr(x.conv2, "bias", nn.Parameter(torch.ones(128))),
    "a padding mode": lambda x: setattr(x.conv2, "padding_mode", "replicate"),
    "a shortcut": lambda x: x.downsample.append(nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_block_runs_as_it_is(change):
    backbone = lively("r18").eval()
    change(backbone.body.layer2[0])
    assert_like_timm(backbone)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d((2, 3), dilation=(2, 1)),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d((3,), (2,)),
        nn.AvgPool2d(3, 2, 1),
    ],
    ids=str,
)
def test_any_pooling_agrees(pool):
    backbone = lively("r18").eval()
    backbone.body.maxpool = pool
    pixels = torch.rand(1, 3, 40, 44)
    with torch.no_grad():
        assert_near(backbone.feature_maps(pixels), backbone.body(pixels))


@torch.no_grad()
def test_large_maps_outlive_the_next_call():
    backbone, pixels = lively("r18").eval(), torch.rand(2, 1, 3, 512, 520)
    first = backbone(pixels[0])
    backbone(pixels[1])
    assert_near(first, backbone.body(pixels[0]))


def test_a_map_that_a_hook_kept_is_not_overwritten():
    backbone, kept = lively("r18").eval(), []
    backbone.body.maxpool.register_forward_hook(lambda *call: kept.append(call[2]))
    assert_like_timm(backbone)
    assert_near(kept[:1], kept[1:])
