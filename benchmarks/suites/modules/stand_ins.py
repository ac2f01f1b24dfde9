"""The compiled extensions that `install` stands in for, called as their projects call them.

The originals have no CPU kernels, so each races the peers of the operator below it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.harness import Benchmark, Settings, sizes
from benchmarks.suites.operators import random_attention, random_convolution
from benchmarks.suites.third_party import authors_settings, random_dcnv3
from unihead_ops.compat import _buffers, dcnv2, dcnv3, dcnv4, deformable_detr


class _OnExtension(torch.autograd.Function):
    """The projects' own autograd functions: each pass is one call of the extension."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *tensors: Tensor) -> Tensor:
        ctx.differentiate = backward
        ctx.save_for_backward(*tensors)
        return forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.differentiate(*ctx.saved_tensors, grad)


def _deformable_detr(**arguments: Tensor) -> Tensor:
    def backward(*tensors: Any) -> list[Tensor | None]:
        value, locations, weights = deformable_detr.ms_deform_attn_backward(*tensors)
        return [value, None, None, locations, weights]

    return _OnExtension.apply(deformable_detr.ms_deform_attn_forward, backward, *arguments.values())


def _flash_deform_attn(**arguments: Tensor) -> Tensor:
    value, shapes, starts, locations, weights = arguments.values()
    samples = torch.cat([locations.flatten(3), weights.flatten(3).log()], dim=3)
    return dcnv4.FlashDeformAttnFunction.apply(value, shapes, starts, samples, 64, weights.shape[4])


def _dcnv2(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor, stride: Any, padding: Any
) -> Tensor:
    settings = *weight.shape[2:], *stride, *padding, 1, 1, mask.shape[1] // weight[0, 0].numel()
    bias = weight.new_zeros(len(weight))

    def forward(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
        return dcnv2.dcn_v2_forward(input, weight, bias, offset, mask, *settings)

    def backward(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, grad: Tensor) -> Any:
        return dcnv2.dcn_v2_backward(input, weight, bias, offset, mask, grad, *settings)[:4]

    return _OnExtension.apply(forward, backward, input, offset, mask, weight)


def _dcnv3(input: Tensor, offset: Tensor, mask: Tensor, padding: int) -> Tensor:
    settings = authors_settings(input, mask)

    def forward(*tensors: Any) -> Tensor:
        return dcnv3.dcnv3_output(*tensors, *settings, 256, 0)

    def backward(input: Tensor, offset: Tensor, mask: Tensor, grad: Tensor) -> list[Tensor]:
        return dcnv3.dcnv3_backward(input, offset, mask, *settings, grad, 256, 0)

    return _OnExtension.apply(forward, backward, input, offset, mask)


def _dcnv4(input: Tensor, offset: Tensor, mask: Tensor, padding: int) -> Tensor:
    by_group = [x.unflatten(3, (mask.shape[3] // 9, -1)) for x in (offset, mask)]
    packed = torch.cat(by_group, dim=4).flatten(3)
    packed = pad(packed, (0, -packed.shape[3] % 8))
    return dcnv4.DCNv4Function.apply(input, packed, *authors_settings(input, mask), 256, 0)


_EXTENSIONS: dict[str, tuple[Callable[..., Benchmark], Callable[..., Tensor]]] = {
    "Deformable DETR extension": (random_attention, _deformable_detr),
    "FlashDeformAttn": (random_attention, _flash_deform_attn),
    "DCNv2": (random_convolution, _dcnv2),
    "BasicSR and detectron2": (random_convolution, _buffers.modulated_deform_conv),
    "DCNv3": (random_dcnv3, _dcnv3),
    "DCNv4": (random_dcnv3, _dcnv4),
}


def extensions(settings: Settings) -> Iterator[Benchmark]:
    for name, (random_case, ours) in _EXTENSIONS.items():
        work = f"install, {name}"
        for draw in sizes.draws(settings, work):
            yield replace(random_case(draw, settings, ours), work=work)
