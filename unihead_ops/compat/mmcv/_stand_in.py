"""What `mmcv._ext` is when mmcv is not compiled. `install` adds the deformable functions.

The signatures are those that `mmcv.ops` calls, which hands over the tensors to fill.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import torchvision.ops
from torch import Tensor

from unihead_ops._core.tensors import wide_type
from unihead_ops._core.torch_private import roi_align_gradient
from unihead_ops.compat._passes import recomputed_gradients

_AVERAGE_POOLING = 1


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """Importing `mmcv.ops` checks that all of some hundred functions exist."""
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)


def _refuse(operator: str) -> NoReturn:
    raise NotImplementedError(
        f"mmcv's {operator} needs a compiled mmcv. unihead_ops stands in only for deformable "
        "convolution and attention, nms, average RoIAlign and sigmoid focal loss."
    )


def get_compiler_version() -> str:
    """For `collect_env`, which mmdetection 2 calls before it trains."""
    return "n/a (unihead_ops stands in for the compiled operators)"


get_compiling_cuda_version = get_compiler_version


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.to(wide_type(boxes))
    if offset:  # A box then includes its last row and column.
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    *_argmax: Tensor,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
    **_size: int,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        _refuse("RoIAlign with pool_mode='max'")
    settings = output.shape[2:], spatial_scale, sampling_ratio, aligned
    real = wide_type(input)
    output.copy_(torchvision.ops.roi_align(input.to(real), rois.to(real), *settings))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    _argmax_y: Tensor,
    _argmax_x: Tensor,
    grad_input: Tensor,
    *,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    **_: Any,
) -> None:
    sizes = *grad_output.shape[2:], *grad_input.shape
    real = wide_type(grad_output)
    gradient = roi_align_gradient(
        grad_output.to(real), rois.to(real), spatial_scale, *sizes, sampling_ratio, aligned
    )
    grad_input.copy_(gradient)


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    def loss(logits: Tensor) -> Tensor:
        return _focal_loss(logits, target, weight, gamma, alpha)

    logits = input.to(wide_type(input))
    (gradient,) = recomputed_gradients(loss, [logits], [True], torch.ones_like(logits))
    grad_input.copy_(gradient)


def _focal_loss(
    logits: Tensor, labels: Tensor, class_weights: Tensor, gamma: float, alpha: float
) -> Tensor:
    """The background's label is the number of classes. No `class_weights` is an empty tensor."""
    logits = logits.to(wide_type(logits))
    is_positive = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    margins = torch.where(is_positive, logits, -logits)
    # (1 - p)^γ, by its logarithm: for γ < 1 the power has an infinite slope where p rounds to 1.
    focus = (gamma * F.logsigmoid(-margins)).exp()
    loss = -focus * F.logsigmoid(margins)
    loss = torch.where(is_positive, alpha * loss, (1 - alpha) * loss)
    if class_weights.numel() == 0:
        return loss
    # mmcv reads the background's weight from past the end of the table. Here it is one.
    return loss * F.pad(class_weights, (0, 1), value=1)[labels, None]
