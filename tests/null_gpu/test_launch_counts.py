"""How many launches the host makes, and that a replayed plan makes the very same ones."""

from unittest import mock

import pytest
import torch

from benchmarks.harness.inputs import Inputs, pyramid
from tests.null_gpu import call
from tests.null_gpu.counters import counting
from tests.null_gpu.test_host_code import GPU, assert_never_waits, operator_step, run_and_capture
from unihead_ops._backends import Kernels
from unihead_ops._core import plans
from unihead_ops._core.operator import forget_routes
from unihead_ops.nn import UniHead


def tower_step(training):
    """In float16, since the null GPU's cuDNN has no bfloat16."""
    tower = UniHead(256).to(GPU).train(training)
    inputs = Inputs(GPU, torch.float16, batch=2)
    levels = [inputs.feature_map(shape, 256, False) for shape in pyramid(800, 1344)]

    def step():
        with (
            torch.autocast("cuda", torch.float16, cache_enabled=False),
            torch.set_grad_enabled(training),
        ):
            classes, boxes = tower(levels)
        if training:
            torch.autograd.grad(classes + boxes, [*levels, *tower.parameters()], classes + boxes)

    return step


def launches_as_triton_sees_them(step):
    """Each launch's grid, kernel and arguments, with a pointer as its offset within 512 bytes."""
    from triton.backends.nvidia.driver import CudaLauncher

    def plain(value):
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value
        return address % 512 if type(address) is int and address > 2**40 else address

    def spy(launcher, *arguments):
        seen.append(plain((*arguments[:5], *arguments[9:])))
        launch(launcher, *arguments)

    seen, launch = [], CudaLauncher.__call__
    with mock.patch.object(CudaLauncher, "__call__", spy), counting() as counts:
        step()
    return seen, counts.launches


def before_and_after_planning(make_step, *arguments):
    forget_routes()
    step = make_step(*arguments)
    step()
    before = launches_as_triton_sees_them(step)
    for _ in range(plans.RECORD_AFTER_RUNS):
        step()
    with mock.patch.object(Kernels, "run", None):  # No launch code runs any more.
        assert launches_as_triton_sees_them(step) == before
        assert_never_waits(*run_and_capture(lambda: step))
    return before[1].total()


@pytest.mark.parametrize(
    ("make_step", "arguments", "most"),
    [
        (tower_step, [False], 79),
        (tower_step, [True], 302),
        (operator_step, ["deform_conv2d", None], 16),
        (operator_step, ["ms_deform_attn", None], 8),
        (operator_step, ["dual_axial_attention", None], 10),
        (operator_step, ["channel_attention", None], 10),
    ],
)
def test_launches(make_step, arguments, most):
    assert call(before_and_after_planning, make_step, *arguments) <= most
