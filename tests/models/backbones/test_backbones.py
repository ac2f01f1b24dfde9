"""timm's networks as backbones."""

import pytest
import timm
import torch

from unihead_models import create_model
from unihead_models.backbones.base import BackboneOptions, Freezing
from unihead_models.backbones.catalog import BACKBONES, create_backbone


@pytest.mark.parametrize(
    "name", ["r18", "swin_t", "convnext_atto", "mobilenetv3_small_050", "test_vit"]
)
def test_any_backbone_gives_channels_last_maps_at_the_right_strides(name):
    strides = (4, 8, 16, 32)
    backbone = create_backbone(name, strides, Freezing(), BackboneOptions())
    maps = backbone(torch.rand(1, 3, 64, 96))
    for x, channels, stride in zip(maps, backbone.channels, strides, strict=True):
        assert x.shape == (1, channels, 64 // stride, 96 // stride)
        assert x.is_contiguous(memory_format=torch.channels_last)
    sum(x.sum() for x in maps).backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["fcos_convnext_atto", "tsst_convnext_atto", "tsst_swin_t"])
def test_a_detector_pads_to_what_its_backbone_needs(name):
    with torch.no_grad():
        (found,) = create_model(name, 2).eval()([torch.rand(3, 3, 5)])
    assert found["boxes"].isfinite().all()


def test_a_network_of_one_image_size_is_refused():
    with pytest.raises(ValueError, match="one image size only"), torch.device("meta"):
        create_model("atss_maxvit_tiny_tf_224")


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "hrnet_w18_small"])
def test_unusual_networks_train_every_parameter(name):
    with torch.device("meta"):
        model = create_model(f"atss_{name}", 2)
    target = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}
    sum(model([torch.empty(3, 64, 96, device="meta")], [target]).values()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["inception_v3", "halonet26t"])
def test_a_network_that_cannot_serve_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"timm's {name} cannot be"), torch.device("meta"):
        create_model(f"atss_{name}")


def test_trying_a_network_out_leaves_no_trace():
    with torch.inference_mode():
        backbone = create_backbone("resnet10t", (8, 16, 32), Freezing(), BackboneOptions(False))
    assert backbone.body.bn1.num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in backbone.parameters())


@pytest.mark.parametrize("entry", BACKBONES.values(), ids=BACKBONES)
def test_default_weights_are_known_to_timm(entry):
    assert timm.get_pretrained_cfg(f"{entry.architecture}.{entry.tag}").hf_hub_id


def test_weights_are_fetched_only_on_request(monkeypatch):
    requests = []
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained",
        lambda model, pretrained_cfg, **_: requests.append(pretrained_cfg["hf_hub_id"]),
    )
    create_model("atss_r18")
    assert requests == []
    create_model("atss_r18", pretrained_backbone=True)
    create_model("atss_r18", pretrained_backbone=True, backbone_tag="a1_in1k")
    assert requests == ["timm/resnet18.tv_in1k", "timm/resnet18.a1_in1k"]


def test_frozen_stages_record_no_graph():
    backbone = create_backbone("r18", (4, 8, 16, 32), Freezing(), BackboneOptions())
    maps = backbone(torch.rand(1, 3, 32, 32))
    assert [x.requires_grad for x in maps] == [False, True, True, True]
