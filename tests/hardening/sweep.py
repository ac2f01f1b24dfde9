"""Seeded random cases with hostile coordinates, strides and level tables, for the sanitizers.

    python -m tests.hardening.sweep FIRST_SEED COUNT [CPU_MODULE …]

The cases take turns among the given CPU libraries and the host-run CUDA kernels.
"""

import random
import sys
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch

from tests.emulator import EmulatedBackend, import_kernels
from tests.emulator.launches import launch_with_table
from tests.ops import test_tower_operators as steps
from tests.ops.cases import channel_attention, dcnv3, deform_attn, deform_conv, dual_axial_attention
from tests.ops.compare import assert_same, convert, incoming_gradient, is_float, run
from tests.ops.test_survival_autograd import deterministic
from tests.ops.test_survival_inputs import LAYOUTS
from unihead_ops import nn, use_backend
from unihead_ops._backends import Backend
from unihead_ops._core.examples import Draw, both_passes, relative_error, widened
from unihead_ops._core.operator import REGISTRY
from unihead_ops.ops.deform_attn.table import LevelTable

WILD_NUMBERS = [
    torch.nan,
    torch.inf,
    -torch.inf,
    3e38,
    -3e38,
    2.0**31,
    -(2.0**31),
    2.0**24,
    -1.0,
    0.0,
]
WILD_INTEGERS = [
    -(2**63),
    -(2**31),
    -1,
    0,
    1,
    2,
    5,
    2**15,
    2**24,
    2**31 - 1,
    2**31,
    2**32,
    2**63 - 1,
]


@dataclass(frozen=True)
class LoadedBackend(Backend):
    """The CPU library at `path`. By `name`, the launch code chooses our products or PyTorch's."""

    path: str

    @property
    def library(self):
        return import_kernels(self.path)


def convolution(draw, scale=1):
    kernel = draw.randint(1, 3), draw.randint(1, 4)
    groups, offset_groups = draw.choice([(1, 1), (1, 1), (1, 2), (2, 1), (3, 2)])
    made = deform_conv.make(
        draw.randint(0, 2),
        draw.randint(1, 6) * scale + 2 * (kernel[0] - 1),
        draw.randint(1, 9) * scale + 2 * (kernel[1] - 1),
        channels=groups * offset_groups * draw.choice([1, 3, 8, 17, 32, 72][: 7 - groups]),
        out_channels=groups * draw.choice([1, 7, 16, 70, 150]),
        kernel=kernel,
        stride=(draw.randint(1, 3), draw.randint(1, 2)),
        padding=(draw.randint(0, 2), draw.randint(0, 2)),
        dilation=(draw.randint(1, 2), draw.randint(1, 2)),
        groups=groups,
        offset_groups=offset_groups,
        bias=draw.random() < 0.5,
        mask=draw.random() < 0.7,
    )
    check(draw, deform_conv.CASE, made, coordinates="offset")


def attention_arguments(draw):
    return deform_attn.make(
        *small_batch(draw),
        levels=draw.randint(1, 5),
        heads=draw.randint(1, 3),
        head_size=draw.choice([1, 3, 8, 16, 20, 32, 64, 70]),
        points=draw.randint(1, 9),
        queries=draw.choice([None, 0, 1, 19]),
    )


def attention(draw):
    check(draw, deform_attn.CASE, attention_arguments(draw), coordinates="sampling_locations")


def dcnv3_window(draw):
    kernel = draw.randint(1, 5), draw.randint(1, 3)
    made = dcnv3.make(
        draw.randint(0, 2),
        draw.randint(1, 6) + 2 * (kernel[0] - 1),
        draw.randint(1, 9) + 2 * (kernel[1] - 1),
        *small_heads(draw),
        kernel_size=kernel,
        stride=(draw.randint(1, 3), draw.randint(1, 2)),
        padding=(draw.randint(0, 2), draw.randint(0, 2)),
        dilation=(draw.randint(1, 2), draw.randint(1, 2)),
        offset_scale=draw.choice([1.0, 2.0]),
        remove_center=kernel == (3, 3),
    )
    check(draw, dcnv3.CASE, made, coordinates="offset")


def unchecked_level_table(draw, backend):
    """As when the table is on a GPU, where only the kernel sees it."""
    value, shapes, _, locations, weights = attention_arguments(draw).values()
    if weights.numel() == 0:
        return
    shapes = torch.tensor(shapes)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    for table in (shapes, starts):
        scatter(draw, table, WILD_INTEGERS)
    table = LevelTable([], shapes, draw.choice([starts, None]), [weights.shape[4]] * len(shapes))
    inputs = value, locations.flatten(3, 4), weights.flatten(3), None
    output, gradients = launch_with_table(backend, table, *inputs)
    assert all(result.isfinite().all() for result in (output, *gradients))


def dual_axial(draw):
    options = {"stripe": draw.randint(1, 4), "cab": draw.choice(["both", "weight", None])}
    made = dual_axial_attention.make(*small_batch(draw, 20), *small_heads(draw), **options)
    check(draw, dual_axial_attention.CASE, made)


def channel(draw):
    batch, height, width = small_batch(draw, 20)
    made = channel_attention.make(batch, height, width + 3, *small_heads(draw), draw.random() < 0.7)
    check(draw, channel_attention.CASE, made)


def tower(draw):
    channels, batch = draw.choice([32, 96]), draw.randint(1, 2)
    model = nn.UniHead(channels, 1, 1, stripe=draw.randint(1, 2)).train(draw.random() < 0.5)
    sizes = [(draw.randint(1, 18), draw.randint(1, 18)) for _ in range(draw.randint(2, 3))]
    levels = [draw.choice(LAYOUTS)(torch.randn(batch, channels, *size)) for size in sizes]
    with torch.autocast("cpu", enabled=draw.random() < 0.3):
        class_features, box_features = model(levels)
    sum(x.float().square().mean() for x in (*class_features, *box_features)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def tower_step(draw):
    """One of the tower's own operators, at widths that the tower never has."""
    rows, sizes = draw.randint(1, 110), [draw.randint(1, 14) for _ in range(4)]
    case = draw.choice(
        [
            partial(steps.linear_case, rows=rows),
            partial(steps.feed_forward_case, rows=rows, streams=draw.randint(1, 2)),
            partial(steps.gram_case, sizes=sizes),
            partial(steps.depthwise_case, size=draw.choice([1, 3]), sizes=sizes),
        ]
    )
    function, arguments = case(channels=draw.choice([3, 17, 64, 70, 131]))
    function = steps.joined(function)
    expected = run(steps.eager(function), convert(arguments, dtype=torch.float64))
    assert_same(run(function, convert(arguments)), expected, 1e-3)


def registered_example(draw):
    """Any operator that has kernels here, so that a new one is swept from the start."""
    here = [x for x in REGISTRY.values() if x.fuses(torch.empty(0))]
    operator = draw.choice(
        [x for x in here if x.implementation_for(torch.empty(0)).kind != "triton"]
    )
    sizes = [draw.randint(2, 9) for _ in range(2 * draw.randint(1, 3))]
    call = draw.choice(operator.examples)(
        Draw(sizes, draw.choice([32, 96]), batch=draw.randint(1, 2))
    )
    expected = both_passes(
        operator.reference, widened(call, torch.float64), operator.differentiable
    )
    actual = both_passes(operator, call, operator.differentiable)
    assert relative_error([*chain(*actual)], [*chain(*expected)]) < 1e-3


def small_batch(draw, side=9):
    return draw.randint(0, 3), draw.randint(1, side), draw.randint(1, side)


def small_heads(draw):
    return draw.randint(1, 3), draw.choice([1, 5, 16, 24, 33, 64])


def scatter(draw, tensor, numbers):
    for _ in range(draw.choice([0, 1, 2, 30]) if tensor.numel() else 0):
        tensor[tuple(draw.randrange(size) for size in tensor.shape)] = draw.choice(numbers)


def check(draw, case, made, coordinates=None):
    """With any layouts and any wanted gradients, the output and its NaNs are the reference's."""
    if coordinates:
        scatter(draw, made[coordinates], WILD_NUMBERS)
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    arguments = convert(made, dtype=dtype, precise=case.precise)
    names = [name for name, value in arguments.items() if is_float(value)]
    wanted = draw.sample(names, draw.randint(1, len(names)))
    for name in names:
        arguments[name] = in_any_layout(draw, arguments[name].detach()).requires_grad_(
            name in wanted
        )
    expected = case.reference(**convert(arguments, dtype=torch.float64)).detach()
    with deterministic(draw.random() < 0.2):
        grad_output = in_any_layout(draw, incoming_gradient(expected).to(dtype))
        output = run(case.function, arguments, grad_output)["output"]
    assert torch.equal(output.isnan(), expected.isnan())
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    assert_same({"output": output.nan_to_num()}, {"output": expected.nan_to_num()}, tolerance)


def in_any_layout(draw, tensor):
    return draw.choice(LAYOUTS)(tensor) if draw.random() < 0.5 else tensor


def run_case(seed, cpu_modules):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [convolution, attention, None] * 3 + [dcnv3_window, registered_example] * 2
    if seed % 2:
        card = {"capability": draw.choice([75, 80, 90]), "multiprocessors": draw.choice([1, 132])}
        backend = EmulatedBackend(**card, reverse=draw.random() < 0.5)
    else:
        backend = LoadedBackend(
            draw.choice(["avx2", "avx2", "baseline"]), False, draw.choice(cpu_modules)
        )
        kinds += [dual_axial, channel] * 3 + [tower, tower_step, tower_step]
        kinds += [partial(convolution, scale=5)]  # Large enough to be cut into parts.
        torch.set_num_threads(draw.choice([1, 1, 2, 3, 7]))
    kind = draw.choice(kinds)
    with use_backend(backend):
        kind(draw) if kind else unchecked_level_table(draw, backend)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        print("seed", seed, flush=True)  # The last one printed is the one that failed.
        run_case(seed, sys.argv[3:])
    print(count, "cases passed")
