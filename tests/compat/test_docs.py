"""Runs the Python snippets of docs/drop-in.md, in a folder that holds the files that they name."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image

import unihead_ops
from tests.compat import mmdet_models, transformers_models
from tests.compat.checks import launched_kernels

PAGE = (Path(__file__).parents[2] / "docs" / "drop-in.md").read_text(encoding="utf-8")
SNIPPETS = {
    section.partition("\n")[0]: code
    for section in PAGE.split("\n## ")
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL)
}


@pytest.fixture
def run_snippet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(heading):
        names = {}
        with launched_kernels() as kernels:
            exec(SNIPPETS[heading], names)
        return names, kernels

    return run


def test_each_snippet_has_a_test_below():
    assert PAGE.count("```python") == len(SNIPPETS) == 6


def test_register(run_snippet):
    _, kernels = run_snippet("`accelerate`")
    assert kernels == ["dcnv3_forward"]


def test_transformers(run_snippet):
    # A local folder of that name takes the place of the hub's model.
    transformers_models.deformable_detr().save_pretrained("SenseTime/deformable-detr")
    names, kernels = run_snippet("transformers")
    assert names["logits"].shape == (1, 5, 3)
    assert kernels.count("deform_attn_forward") == 3


@pytest.mark.usefixtures("_restore_torchvision")
def test_torchvision(run_snippet):
    _, kernels = run_snippet("torchvision")
    assert kernels.count("deform_conv_forward") == 2


def test_extension(run_snippet):
    names, _ = run_snippet("Deformable DETR's extension")
    assert names["MSDA"] is sys.modules.pop("MultiScaleDeformableAttention")


@pytest.mark.usefixtures("mmcv_ops")
@pytest.mark.filterwarnings("ignore:checkpoint is None")
def test_mmdetection(run_snippet):
    config = mmdet_models.shrunk_config("deformable_detr")
    config.test_dataloader.dataset.pipeline[1].scale = (96, 64)
    config.dump("config.py")
    Image.effect_noise((48, 32), 50).convert("RGB").save("image.jpg")
    names, kernels = run_snippet("mmcv and mmdetection")
    assert names["boxes"].shape == (6, 4)
    assert kernels.count("deform_attn_forward") == 3


def test_export(run_snippet):
    run_snippet("Export")
    assert b"DeformConv" in Path("model.onnx").read_bytes()


def test_gradients_at_whole_pixels_differ_from_torchvisions_only_at_minus_one():
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 1, 1)
    offset = torch.zeros(1, 2, 7, 7, requires_grad=True)  # Samples at -1, 0, … 5.
    ours, theirs = (
        torch.autograd.grad(convolve(x, offset, weight, padding=1).sum(), offset)[0]
        for convolve in (unihead_ops.deform_conv2d, torchvision.ops.deform_conv2d)
    )
    torch.testing.assert_close(ours[..., 1:, 1:], theirs[..., 1:, 1:])
    assert not ours[..., 0, :].any()
    torch.testing.assert_close(theirs[0, 0, 0, 1:6], torch.conv2d(x, weight).sum(1)[0, 0])
