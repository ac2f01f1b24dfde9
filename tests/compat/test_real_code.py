"""Against other projects' own code. Each test is skipped unless its package or clone is there.

benchmarks/suites/third_party/sources.py says where those are sought.
"""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import unihead_ops
from benchmarks.harness import Settings
from benchmarks.suites.third_party import build, sources
from benchmarks.suites.third_party.models import MODELS, internimage_file
from tests.compat.checks import assert_same, launched_kernels, outputs_and_gradients, randomize
from unihead_ops._core.examples import relative_error

pytestmark = pytest.mark.slow


def or_skip(function, *arguments):
    try:
        return function(*arguments)
    except ModuleNotFoundError as error:
        pytest.skip(str(error))


@pytest.mark.filterwarnings("error:accelerate")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_accelerate_keeps_the_results(model):
    original = or_skip(build, model, Settings(torch.device("cpu"), torch.float32))
    images = torch.randn(1, model.channels, *(min(side, 224) for side in model.size))
    accelerated = unihead_ops.accelerate(copy.deepcopy(original))
    with launched_kernels() as kernels:
        expected = tree_leaves(model.run(original, images))
        assert not kernels
        actual = tree_leaves(model.run(accelerated, images))
    assert kernels
    assert relative_error(actual, expected) < 1e-3


def assert_same_layers(ours, theirs, *inputs):
    ours.load_state_dict(randomize(theirs).state_dict())
    names = sorted(dict(theirs.named_parameters()))
    actual, expected = (
        outputs_and_gradients(functools.partial(x, *inputs), map(x.get_parameter, names))
        for x in (ours.double(), theirs.double())
    )
    assert_same(actual, expected, tolerance=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel_size": 5, "pad": 2, "dw_kernel_size": 3, "remove_center": True},
        {"center_feature_scale": True, "norm_layer": "BN", "act_layer": "SiLU", "offset_scale": 2},
    ],
)
def test_dcnv3_is_its_authors_module(options):
    torch.manual_seed(0)
    theirs = or_skip(internimage_file, "ops_dcnv3.modules").DCNv3_pytorch(**options)
    assert_same_layers(unihead_ops.nn.DCNv3(**options), theirs, torch.randn(2, 6, 7, 64).double())


@pytest.mark.parametrize(
    "options",
    [
        {"dw_kernel_size": 3, "output_bias": False},
        {"center_feature_scale": True, "remove_center": True, "without_pointwise": True},
    ],
)
def test_dcnv4_is_its_authors_module(options):
    """Their autograd function needs a GPU, so both modules sample with ours."""
    torch.manual_seed(0)
    root = or_skip(sources.clone, "DCNv4") / "DCNv4_op"
    file = sources.load(root, "DCNv4.modules.dcnv4", mocked=["DCNv4.functions"])
    file.DCNv4Function = unihead_ops.compat.dcnv4.DCNv4Function
    inputs = torch.randn(2, 42, 64).double(), (6, 7)
    assert_same_layers(unihead_ops.nn.DCNv4(**options), file.DCNv4(**options), *inputs)


PRELUDE = """
import sys, torch, torchvision, unihead_ops
from pathlib import Path
from benchmarks.suites.third_party.sources import load
from tests.compat.checks import *
from tests.compat.foreign import attend
root = Path(sys.argv[1])

def check(ours, theirs, leaves):
    with launched_kernels() as kernels:
        actual = outputs_and_gradients(ours, leaves)
    assert ran_both_passes(kernels, "d")
    with unihead_ops.use_backend("eager"):
        assert_same(actual, outputs_and_gradients(theirs, leaves), 1e-4)

def leaves(*shapes):
    return [torch.rand(shape, requires_grad=True) for shape in shapes]

def check_convolution(function):
    x, offset, mask, weight, bias = tensors = leaves(
        (2, 4, 7, 9), (2, 36, 4, 5), (2, 18, 4, 5), (6, 4, 3, 3), (6,)
    )
    check(
        lambda: function(*tensors),
        lambda: torchvision.ops.deform_conv2d(x, offset, weight, bias, 2, 1, 1, mask),
        tensors,
    )

def check_attention(function):
    value, *samples = tensors = leaves((2, 26, 2, 8), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))
    shapes, starts = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    check(
        lambda: function.apply(value, shapes, starts, *samples, 64),
        lambda: attend(value, shapes, *samples),
        tensors,
    )
"""
# The clone, and a script that reaches its compiled extension through its own wrappers.
SCRIPTS = {
    "DCNv2": "check_convolution(lambda *x: load(root, 'dcn_v2').dcn_v2_conv(*x, 2, 1, 1, 2))",
    "Deformable-DETR": """
check_attention(load(root, "models.ops.functions.ms_deform_attn_func").MSDeformAttnFunction)
""",
    "dinov3": """
file = load(root, "dinov3.eval.segmentation.models.utils.ms_deform_attn")
check_attention(file.MSDeformAttnFunction)
""",
    "detrex": """
file = load(root, "detrex.layers.multi_scale_deform_attn")
check_attention(file.MultiScaleDeformableAttnFunction)
""",
    "detectron2": """
file = load(root, "detectron2.layers.deform_conv", mocked=["detectron2.layers.wrappers"])
check_convolution(lambda *x: file.modulated_deform_conv(*x, 2, 1, 1, 1, 2))
""",
    "InternImage": """
file = load(root / "classification", "ops_dcnv3.modules.dcnv3")
ours, theirs, x = file.DCNv3(), randomize(file.DCNv3_pytorch()), leaves((2, 6, 7, 64))
ours.load_state_dict(theirs.state_dict())
check(lambda: ours(*x), lambda: theirs(*x), x)
""",
    "DCNv4": """
file = load(root / "classification", "models.flash_intern_image")
model = file.FlashInternImage(channels=16, depths=[1] * 4, groups=[1, 2, 4, 8])
model, x = randomize(model).eval(), leaves((1, 3, 64, 96))
check(lambda: model(*x), lambda: model(*x), x)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_repository_needs_no_compiling(name, tmp_path, monkeypatch):
    root, script = or_skip(sources.clone, name), tmp_path / "script.py"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    script.write_text(PRELUDE + SCRIPTS[name])
    command = [sys.executable, "-m", "unihead_ops", "run", script, root]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
