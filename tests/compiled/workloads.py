"""Calls at the detector's real sizes, on meta tensors, for `compile_launches` to compile."""

from unittest import mock

import torch

from unihead_ops import use_backend
from unihead_ops._backends.libraries import CUDA
from unihead_ops._core.examples import Draw, both_passes
from unihead_ops._core.operator import REGISTRY
from unihead_ops._core.passes import tensors_of
from unihead_ops._core.routes import Route
from unihead_ops.ops.channel_attention.call import Call as ChannelCall
from unihead_ops.ops.dual_axial_attention.call import Call as DualAxialCall

PYRAMID = [100, 168, 50, 84, 25, 42, 13, 21, 7, 11]
TRITON_OPERATORS = [
    name
    for name, operator in REGISTRY.items()
    if any(kernels.kind == "triton" for kernels in operator.implementations)
]
TOWER_STEPS = [name for name in TRITON_OPERATORS if ".tower." in REGISTRY[name].package]


def launch(name, call):
    operator = REGISTRY[name]
    # Or meta tensors would go to the backward pass's fake kernel.
    directly = mock.patch("unihead_ops._core.operator._can_skip_dispatcher", return_value=True)
    with use_backend(CUDA), directly:
        route = Route(operator, operator.implementation_of(call))
        both_passes(
            lambda call: route.run(call, tensors_of(call)), call, operator.differentiable, list
        )


def drawing(sizes=PYRAMID, batch=2, dtype=torch.bfloat16, channels=256):
    return Draw(sizes, channels, dtype, "meta", batch)


def examples(names, **options):
    for name in names:
        for example in REGISTRY[name].examples:
            launch(name, example(drawing(**options)))


def dual_axial(heads=8, head_size=16, stripe=1, **options):
    draw, channels = drawing(**options), heads * head_size
    cab = draw.shared(draw.normal(2, channels, 3, 3)), draw.shared(draw.normal(2, channels))
    qkv = draw.tokens(5, heads, head_size)
    launch("dual_axial_attention", DualAxialCall(qkv, None, None, *cab, draw.sizes, 0.25, stripe))


def channel(heads=2, head_size=128, normalize=True, **options):
    draw = drawing(**options)
    features = [draw.tokens(heads, head_size) for _ in "qkv"]
    temperature = draw.shared(draw.normal(heads))
    launch("channel_attention", ChannelCall(*features, temperature, draw.sizes, normalize))
