"""Names, options, counts and initial values."""

import json
import math

import pytest
import torch
from torch import nn

from benchmarks import flops as tables
from unihead_models import create_model, list_models
from unihead_models.detectors import flops
from unihead_models.detectors.factory import parse_name


def outline(name, **options):
    with torch.device("meta"):
        return create_model(name, **options)


def trainable(model):
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def test_every_name_builds():
    names = list_models()
    assert len(set(names)) == (9 * 2 + 2) * 6
    for name in names:
        model, parts = outline(name), parse_name(name)
        assert name.endswith(f"_{parts.backbone}")
        assert any(type(m).__name__ == "UniHead" for m in model.modules()) == ("unihead" in name)


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "retinanet_unihead_r50": 37_337_623,
        "retinanet_r50": 37_743_348,
        "freeanchor_unihead_r50": 37_337_623,
        "freeanchor_r50": 37_743_348,
        "fcos_unihead_r50": 31_612_029,
        "fcos_r50": 32_019_802,
        "atss_unihead_r50": 31_662_205,
        "atss_r50": 32_069_978,
        "gfl_unihead_r50": 31_807_420,
        "gfl_r50": 32_215_193,
        "reppoints_unihead_r50": 37_398_681,
        "reppoints_r50": 36_623_734,
        "gflv2_unihead_r50": 33_640_002,
        "gflv2_unihead_swin_t": 38_484_028,
    }.items(),
)
def test_parameter_counts(name, parameters):
    assert trainable(outline(name)) == parameters


@pytest.mark.parametrize(
    ("shared", "split", "parameters"),
    [(3, 3, 44_243_161), (6, 3, 47_772_790), (3, 6, 50_834_422), (6, 6, 54_364_051)],
)
def test_tsst_parameter_counts(shared, split, parameters):
    model = outline("tsst_r50", num_classes=91, num_shared=shared, num_split=split)
    assert trainable(model) == parameters


@pytest.mark.parametrize("row", [row for row in tables.ROWS if row.table == "IV"])
def test_table_iv(row):
    result = tables.compare(row)
    assert result["parameters"] == pytest.approx(row.parameters, abs=0.005)
    assert result["macs"] == pytest.approx(row.macs, rel=0.01)
    assert tables.markdown_line(result).count("|") == tables.header().count("|") // 2


def test_masks_cost_what_their_layers_do():
    faster, mask = (flops.count(f"{kind}_rcnn_r18", (64, 64)) for kind in ("faster", "mask"))
    per_mask = 14 * 14 * 256 * 256 * (4 * 9 + 4) + 28 * 28 * 256 * 81
    assert mask.macs - faster.macs == 100 * per_mask


def test_a_model_says_how_to_rebuild_it():
    model = outline("fcos_unihead_r50", num_classes=7, num_dat=1, locality=None, caffe_style=True)
    options = json.loads(json.dumps(model.options))
    assert repr(outline(model.name, num_classes=model.num_classes, **options)) == repr(model)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolo_r50", {}, "unknown model 'yolo_r50'.*retinanet"),
        ("atss_unihead_r51", {}, "unknown model.*swin_b"),
        ("tsst_unihead_r50", {}, "unknown model"),
        ("atss_r18", {"num_dat": 1}, "has no option num_dat"),
        ("atss_unihead_r18", {"channels": 128}, "has no option channels; .*num_cit"),
        ("atss_unihead_r18", {"num_dat": "two"}, "num_dat must be int"),
        ("atss_unihead_r18", {"num_dat": -1}, "num_dat"),
        ("atss_unihead_r18", {"cab": "flase"}, "cab must be bool"),
        ("atss_unihead_r18", {"locality": "both"}, "locality must be .*paper"),
        ("atss_r18", {"num_classes": 0}, "num_classes"),
        ("atss_r18", {"backbone_tag": "best"}, "no weights tagged 'best'.*a1_in1k"),
        ("atss_swin_t", {"drop_path": 1}, "drop_path"),
        ("atss_swin_t", {"caffe_style": True}, "needs a ResNet"),
        ("atss_r50", {"caffe_style": True, "pretrained_backbone": True}, "do not fit"),
        ("tsst_r18", {"wiring": "best"}, "wiring must be .*released"),
        ("tsst_r18", {"dropout": 1.5}, "dropout"),
        ("tsst_r18", {"num_shared": 0, "num_split": 0}, "not both 0"),
    ],
)
def test_bad_names_and_options(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        outline(name, **options)


@pytest.mark.parametrize("name", ["atss_r18", "gflv2_r18", "reppoints_r18"])
def test_initial_values(name):
    model = create_model(name)
    for key, module in model.named_modules():
        if key.startswith("backbone") or not isinstance(module, nn.Conv2d):
            continue
        weight = module.weight.detach()
        if key.startswith("neck"):
            bound = math.sqrt(6 / (sum(weight.shape[:2]) * weight[0, 0].numel()))
            assert weight.abs().max() == pytest.approx(bound, rel=0.01), key
        else:
            assert weight.std() == pytest.approx(0.01, rel=4 / math.sqrt(weight.numel())), key
        if key == "class_predictor":
            assert module.bias.sigmoid().tolist() == pytest.approx([0.01] * len(weight))
        else:
            assert module.bias is None or not module.bias.any(), key
    if name == "reppoints_r18":
        assert not model.log_spread.any()
        for conv in (model.class_conv, model.refine_conv):
            assert conv.weight.max().item() == pytest.approx(math.sqrt(6 / 2304), rel=0.01)
    else:
        assert [scale.item() for scale in model.scales.factors] == [1] * 5


def test_reppoints_spread_learns_at_a_hundredth_of_its_gradient():
    model = create_model("reppoints_r18", 1)
    first = model.predict(model.pack([torch.rand(3, 32, 32)]))[0].first
    sizes = (first[..., 2:] - first[..., :2]).sum((0, 1))
    # The sizes are proportional to exp(log_spread), so they are their own true gradient.
    (gradient,) = torch.autograd.grad(sizes.sum(), model.log_spread)
    torch.testing.assert_close(gradient, 0.01 * sizes, atol=0, rtol=1e-4)
