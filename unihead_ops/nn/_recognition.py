"""The tests by which a block recognises itself, and so may take its fused form.

A fused form reads its layers' parameters, and never calls them. That is right only while each
layer is just what the block built. Users replace, wrap, prune, quantise and hook layers, at any
time, so a block asks again on every call, and any layer that it does not recognise means no.

These tests run some hundred times in a call of the tower. They read a layer's dictionaries, since
`nn.Module.__getattr__` costs more than a whole test.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from unihead_ops._backends import backend_for
from unihead_ops._core.levels import MAX_LEVELS
from unihead_ops._core.torch_private import (
    TRACED_TENSORS,
    buffers_of,
    has_global_hooks,
    has_hooks,
    layers_of,
    parameters_of,
)
from unihead_ops.ops.tower.layer_norm.op import OPERATOR as LAYER_NORM

Layer = TypeVar("Layer", bound=nn.Module)

# Fusing has a fixed cost, in Python and on the weights, of about two levels of the plain form.
CPU_FUSES_ONE_LEVEL_FROM_ELEMENTS = 1 << 16

# Any other subclass, such as a quantised or a sharded weight, has arithmetic of its own.
ORDINARY_TENSORS = (nn.Parameter, Tensor, *TRACED_TENSORS)


def call_can_fuse(levels: Sequence[Tensor]) -> bool:
    """Whether a block that recognises itself should fuse a call on these NCHW levels."""
    first = levels[0]
    return (
        LAYER_NORM.fuses(first)  # Every fused form starts with it, and each step decides again.
        and not has_global_hooks()
        and len(levels) <= MAX_LEVELS
        and not (len(levels) == 1 and _is_too_small(first))
        and first.shape[0] > 0
        and all(level.dtype == first.dtype for level in levels)
    )


def infers_on_cpu(x: Tensor) -> bool:
    """Whether this is eager float32 inference on our CPU kernels, which may work in place."""
    return (
        x.is_cpu
        and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and LAYER_NORM.fuses(x)
    )


def members(modules: nn.Module) -> list[Any]:
    """The children of a `ModuleList`, each of which could be anything."""
    return [*layers_of(modules).values()]


def is_stock(layer: object, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether a call of `layer` runs the `forward` that `kind` was written with, and nothing else.

    A parametrization makes a subclass, and pruning adds a hook.
    """
    if type(layer) is not kind or kind.forward.__module__ != kind.__module__:
        return False
    return not (has_hooks(layer) or "forward" in layer.__dict__)


def has_parameters(layer: nn.Module, weight_shape: tuple[int, ...], *, bias: bool) -> bool:
    """Whether `layer` has an ordinary weight of this shape, and a bias to match or else none."""
    state = layer.__dict__
    parameters = parameters_of(layer)
    # DataParallel and FSDP put plain attributes in the place of parameters.
    weight: Any = state["weight"] if "weight" in state else parameters.get("weight")
    vector: Any = state["bias"] if "bias" in state else parameters.get("bias")
    if type(weight) not in ORDINARY_TENSORS or weight.shape != weight_shape or weight.is_sparse:
        return False
    if not bias:
        return vector is None and "bias" not in buffers_of(layer)
    return type(vector) in ORDINARY_TENSORS and vector.shape == weight_shape[:1]


def is_linear(layer: object, inputs: int, outputs: int, *, bias: bool = True) -> bool:
    return is_stock(layer, nn.Linear) and has_parameters(layer, (outputs, inputs), bias=bias)


def is_layer_norm(layer: object, channels: int) -> TypeGuard[nn.LayerNorm]:
    return is_stock(layer, nn.LayerNorm) and has_parameters(layer, (channels,), bias=True)


def is_conv(
    layer: object, inputs: int, outputs: int, size: int, *, groups: int = 1, bias: bool = True
) -> bool:
    """Whether `layer` is a square convolution that pads with zeros, to keep a map's size."""
    if not is_stock(layer, nn.Conv2d):
        return False
    state = layer.__dict__
    return (
        keeps_size(layer, size)
        and state["groups"] == groups
        and state["padding_mode"] == "zeros"
        and "_conv_forward" not in state
        and has_parameters(layer, (outputs, inputs // groups, size, size), bias=bias)
    )


def is_depthwise(layer: object, channels: int, size: int) -> bool:
    return is_conv(layer, channels, channels, size, groups=channels)


def keeps_size(conv: nn.Module, size: int) -> bool:
    state, padding = conv.__dict__, size // 2
    return state["stride"] == state["dilation"] == (1, 1) and state["padding"] == (padding, padding)


def are_distinct(tensors: Sequence[Tensor]) -> bool:
    """Whether no two are one tensor, or are views that start at one place."""
    if torch.compiler.is_compiling():
        return len(set(tensors)) == len(tensors)
    places = {x.data_ptr() if type(x) is Tensor and not x.is_meta else id(x) for x in tensors}
    return len(places) == len(tensors)


def _is_too_small(level: Tensor) -> bool:
    if torch.compiler.is_compiling() or not level.is_cpu or backend_for(level).is_gpu:
        return False
    return level.numel() < CPU_FUSES_ONE_LEVEL_FROM_ELEMENTS
