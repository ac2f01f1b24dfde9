"""Our host code on each generation of card: every launch is valid, and nothing waits."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from benchmarks.harness.inputs import Inputs, leaves, pyramid
from benchmarks.harness.targets import random_target
from tests.models.samples import status_of, tiny_training, write_coco
from tests.models.training.runs import read_log
from tests.null_gpu import CAPABILITIES, call
from tests.null_gpu.counters import counting
from tests.null_gpu.shadow import shadowed
from tests.ops.cases import CASES
from tests.ops.compare import FEATURE_TYPES
from tests.ops.test_survival_autograd import deterministic
from unihead_models import create_model, list_models
from unihead_ops.nn import UniHead

GPU = torch.device("cuda")
# A part of the name of a kernel of each operator's forward pass, and of its backward pass.
CUDA_KERNELS = {
    "deform_conv2d": ("conv_", "conv_sweep_kernel"),
    "dcnv3": ("attn_forward_kernel", "attn_backward_kernel"),
    "ms_deform_attn": ("attn_forward_kernel", "attn_backward_kernel"),
}
TRITON_KERNELS = {
    "dual_axial_attention": ("dual_axial_forward", "dual_axial_backward_keys"),
    "channel_attention": ("apply_level_matrices", "channel_token_gradients"),
}
# Each family's smallest detector, with the tower if it takes one.
DETECTORS = [
    name
    for name in list_models()
    if name.endswith("_r18") and name.replace("_r18", "_unihead_r18") not in list_models()
]


@pytest.fixture(params=CAPABILITIES, scope="module", ids="sm_{}".format)
def capability(request):
    return request.param


def half_type():
    """What the trainer would choose. Each further type would cost a compilation of every kernel."""
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def launched(counts, part):
    return any(part in name for name in counts.launches)


@contextmanager
def quiet_about_old_cards():
    with warnings.catch_warnings():
        warnings.simplefilter("error" if half_type() == torch.bfloat16 else "ignore", UserWarning)
        yield


def operator_step(name, dtype):
    shapes = pyramid(400, 672, levels=4)
    make = getattr(Inputs(GPU, dtype or half_type(), batch=2), name)
    arguments = make(shapes if name == "ms_deform_attn" else shapes[0])
    (function,) = (case.function for case in CASES if case.name == name)

    def step():
        output = function(**arguments)
        torch.autograd.grad(output, leaves(arguments), output)

    return step


def tower_step():
    tower = UniHead(256).to(GPU)
    inputs = Inputs(GPU, half_type(), batch=2)
    levels = [inputs.feature_map(shape, 256, True) for shape in pyramid(800, 1344)]

    def step():
        with torch.autocast("cuda", half_type(), cache_enabled=False):
            classes, boxes = tower(levels)
        torch.autograd.grad(classes + boxes, [*levels, *tower.parameters()], classes + boxes)

    return step


def run_and_capture(make_step, *arguments, is_deterministic=False):
    """The counts of a step once it is warm, and of its capture in a CUDA graph."""
    step, stream = make_step(*arguments), torch.cuda.Stream()
    with quiet_about_old_cards(), deterministic(is_deterministic), torch.cuda.stream(stream):
        step()
        with counting() as counts:
            step()
        with counting() as captured, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            step()
    return counts, captured


def assert_never_waits(counts, captured):
    assert not counts.waits
    assert not counts.transfers
    assert not captured.uncaptured
    assert captured.launches >= counts.launches


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("dtype", FEATURE_TYPES, ids=str)
@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_operators(capability, name, dtype, is_deterministic):
    options = {"is_deterministic": is_deterministic, "capability": capability}
    counts, captured = call(run_and_capture, operator_step, name, dtype, **options)
    assert all(launched(counts, kernel) for kernel in CUDA_KERNELS[name])
    assert_never_waits(counts, captured)


@pytest.mark.parametrize("name", TRITON_KERNELS)
def test_triton_operators(capability, name):
    counts, captured = call(run_and_capture, operator_step, name, None, capability=capability)
    for kernel in TRITON_KERNELS[name]:
        assert launched(counts, kernel) == (capability >= 80)
    assert_never_waits(counts, captured)


def test_the_tower(capability):
    counts, captured = call(run_and_capture, tower_step, capability=capability)
    assert launched(counts, "conv_sweep_kernel")
    assert launched(counts, "depthwise_backward") == (capability >= 80)
    assert_never_waits(counts, captured)


def detector_step(name, shape=(64, 96)):
    options = {"num_shared": 1} if "unihead" not in name else {"num_dat": 1, "num_cit": 1}
    model = create_model(name, **options).to(GPU).train()
    images = list(torch.rand(2, 3, *shape).to(GPU))
    targets = [random_target(shape, 3, GPU, model.needs_masks) for _ in images]

    def step():
        with torch.autocast("cuda", half_type()):
            loss = torch.stack(list(model(images, targets).values())).sum()
        loss.backward()
        return loss

    return step


def train_with_values(name):
    torch.manual_seed(0)
    with shadowed(), counting() as counts:
        loss = detector_step(name)().item()
    return loss, counts


@pytest.mark.parametrize("name", DETECTORS)
def test_a_step_of_each_detector(capability, name):
    loss, counts = call(train_with_values, name, capability=capability)
    assert 0 < loss < torch.inf
    assert launched(counts, "conv_sweep_kernel" if "unihead" in name else "attn_backward_kernel")


def count_a_warm_step(name):
    with shadowed():
        step = detector_step(name)
        step()
        with counting() as counts:
            step()
    return counts


@pytest.mark.parametrize("name", ["gfl_unihead_r18", "atss_unihead_r18", "fcos_unihead_r18"])
def test_a_one_stage_step_never_waits_for_the_card(name):
    assert not call(count_a_warm_step, name).waits


def run_command(arguments):
    with shadowed(), counting() as counts:
        return status_of(*arguments), counts


def test_the_train_command(capability, tmp_path):
    data, out = write_coco(tmp_path / "data"), tmp_path / "run"
    arguments = tiny_training(data, out, "--epochs", 1, "--workers", 0)
    status, counts = call(run_command, arguments, capability=capability)
    assert status == 0
    assert launched(counts, "conv_sweep_kernel")
    (epoch,) = read_log(out)
    assert 0 < epoch["loss"] < torch.inf
