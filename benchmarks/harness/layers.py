"""Contenders and benchmarks for an `nn.Module`. Half precision is autocast, as users run it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.harness import Benchmark, Contender, Settings, assemblies
from benchmarks.harness.inputs import Arguments
from unihead_ops._core import examples


def with_lively_weights(module: nn.Module) -> nn.Module:
    """Keeps activations near one, and spreads offsets by a pixel or two.

    Initial weights give every query the same offsets, and let activations vanish or overflow.
    """
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return module


def placed(module: nn.Module, settings: Settings, channels_last: bool = False) -> nn.Module:
    layout = torch.channels_last if channels_last else torch.preserve_format
    return module.to(settings.device, memory_format=layout)  # type: ignore[call-overload]


def contender(
    settings: Settings,
    arguments: Sequence[Any] | Arguments,
    module: nn.Module,
    build: Callable[[], assemblies.Assembly] = assemblies.ours,
) -> Contender:
    """Calls the module with a list of arguments, or a dict of keywords."""
    assembly = build()

    def forward() -> list[Tensor]:
        # PyTorch's FLOP counter cannot follow a module whose input is a leaf that wants a gradient.
        alias = (lambda tensor: tensor[...]) if torch.is_grad_enabled() else Tensor.detach
        inputs = tree_map_only(Tensor, alias, arguments)
        with assembly(), settings.autocast():
            return tree_leaves(module(**inputs) if isinstance(inputs, dict) else module(*inputs))

    leaves = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.requires_grad]
    return Contender(forward, [*leaves, *module.parameters()])


def in_both_modes(
    settings: Settings, module: nn.Module, benchmark: Benchmark
) -> Iterator[Benchmark]:
    """Inference in eval mode, and then training."""
    benchmark = replace(benchmark, tolerance=10 * examples.tolerance(settings.dtype))
    module.eval()
    yield replace(benchmark, passes=("forward",))
    module.train()
    yield replace(benchmark, passes=("forward+backward",))
