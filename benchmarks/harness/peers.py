"""Other people's operators, each behind our signature and called as its own docs advise.

Each loader imports its library, so one that is not installed raises ModuleNotFoundError.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, grid_sample, scaled_dot_product_attention

from unihead_ops import compat

Operator = Callable[..., Tensor]
Loader = Callable[[], Operator]

DISTRIBUTIONS = (
    "torchvision",
    "deformops",
    "tvdcn",
    "mmcv",
    "DCNv4",
    "torch-ms-deform-attn",
    "onnxruntime",
    "openvino",
    "transformers",
    "mmdet",
    "pycocotools",
    "faster-coco-eval",
)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for fixed sizes. It raises where Dynamo would run any part eagerly.

    With `fullgraph`, that covers the recompile limit as well as a graph break.
    """
    return torch.compile(function, dynamic=False, fullgraph=True)


def _torchvision() -> Operator:
    from torchvision.ops import deform_conv2d

    return deform_conv2d


def _deformops_conv() -> Operator:
    from deformops.integrations.torchvision import deform_conv2d

    return deform_conv2d


def _tvdcn() -> Operator:
    import tvdcn

    def convolve(input: Tensor, weight: Tensor, **rest: Any) -> Tensor:
        return tvdcn.deform_conv2d(input, weight, groups=input.shape[1] // weight.shape[1], **rest)

    return convolve


def _mmcv_is_compiled() -> bool:
    import mmcv

    return PathFinder.find_spec("_ext", mmcv.__path__) is not None


def prepare_mmcv() -> None:
    """Lets `mmcv.ops` and mmdet import: on our stand-in, unless mmcv has its own kernels."""
    if not _mmcv_is_compiled():
        compat.mmcv.install()


def _mmcv() -> Operator:
    if not _mmcv_is_compiled():  # After `prepare_mmcv` it would import, and run our kernels.
        raise ModuleNotFoundError("mmcv._ext")
    from mmcv.ops import modulated_deform_conv2d

    def convolve(
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        mask: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
    ) -> Tensor:
        groups = input.shape[1] // weight.shape[1], mask.shape[1] // weight[0, 0].numel()
        tensors = (tensor.contiguous() for tensor in (input, offset, mask, weight))
        return modulated_deform_conv2d(*tensors, bias, stride, padding, dilation, *groups)

    return convolve


CONVOLUTIONS: dict[str, Loader] = {
    "torchvision": _torchvision,
    "deformops": _deformops_conv,
    "tvdcn": _tvdcn,
    "mmcv": _mmcv,
}


def plain_convolution(input: Tensor, weight: Tensor, stride: Any, padding: Any, **_: Any) -> Tensor:
    return conv2d(input, weight, None, stride, padding, groups=input.shape[1] // weight.shape[1])


def grid_sample_attention(
    value: Tensor,
    spatial_shapes: list[tuple[int, int]],
    level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """The steps of transformers' and mmcv's form: stack all samples, weight them, and sum."""
    batch, _, heads, head_size = value.shape
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1)
    levels = value.split([height * width for height, width in spatial_shapes], dim=1)
    samples = [
        grid_sample(
            level.permute(0, 2, 3, 1).reshape(batch * heads, head_size, *shape),
            grids[:, :, index],
            align_corners=False,
        )
        for index, (level, shape) in enumerate(zip(levels, spatial_shapes, strict=True))
    ]
    weights = attention_weights.transpose(1, 2).flatten(0, 1).flatten(2)[:, None]
    summed = (torch.stack(samples, dim=-2).flatten(-2) * weights).sum(-1)
    return summed.view(batch, heads * head_size, -1).transpose(1, 2).contiguous()


def _deformops_attention(backend: str) -> Operator:
    os.environ.setdefault("DEFORMOPS_COMPILE", "1")  # Lets it build its CUDA backend here.
    from deformops.registry import Backend, msda

    def attend(
        value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
    ) -> Tensor:
        return msda(value, shapes, starts, locations, weights.flatten(3), backend=Backend[backend])

    return attend


def _original_kernel() -> Operator:
    from torch_ms_deform_attn import ms_deform_attn

    return ms_deform_attn


# These take the five arguments by position, with the level table as tensors on the device.
ATTENTION_KERNELS: dict[str, Loader] = {
    "deformops triton": partial(_deformops_attention, "TRITON"),
    "deformops cuda": partial(_deformops_attention, "CUDA"),
    "original kernel": _original_kernel,
}


def sdpa_dual_axial(
    q: Tensor, k: Tensor, v: Tensor, cab_weight: Tensor, cab_bias: Tensor
) -> Tensor:
    """Each column, and then each row, as one sequence of `scaled_dot_product_attention`."""

    def along_rows(*maps: Tensor) -> Tensor:
        query, key, value = (tensor.flatten(0, 1).transpose(1, 2) for tensor in maps)
        attended = scaled_dot_product_attention(query, key, value)
        return attended.transpose(1, 2).unflatten(0, maps[0].shape[:2])

    (column_q, row_q), (column_k, row_k) = q.unbind(3), k.unbind(3)
    columns = along_rows(*(tensor.transpose(1, 2) for tensor in (column_q, column_k, v)))
    image = v.flatten(3).permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
    axes = []
    for attended, weight, bias in zip(
        (columns.transpose(1, 2), along_rows(row_q, row_k, v)), cab_weight, cab_bias, strict=True
    ):
        local = conv2d(image, weight[:, None], bias, padding=1, groups=len(weight))
        axes.append(attended + local.permute(0, 2, 3, 1).unflatten(3, v.shape[3:]))
    return torch.stack(axes, dim=3)
