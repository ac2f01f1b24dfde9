"""What `mmcv._ext` is when mmcv is not compiled. `install` adds the deformable functions.

The signatures are those that `mmcv.ops` calls, which hands over the tensors to fill.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import cv2
import torch
import torch.nn.functional as F
import torchvision.ops
from torch import Tensor

from unihead_ops._core.gradients import recomputed_gradients
from unihead_ops._core.tensors import wide_type
from unihead_ops._core.torch_private import roi_align_gradient
from unihead_ops.compat._imports import get_compiler_version

__all__ = [
    "__getattr__",
    "get_compiler_version",
    "get_compiling_cuda_version",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softnms",
]

_AVERAGE_POOLING = 1
_NAIVE, _LINEAR = 0, 1


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """Importing `mmcv.ops` checks that all of some hundred functions exist."""
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)


def _refuse(operator: str) -> NoReturn:
    raise NotImplementedError(
        f"mmcv's {operator} needs a compiled mmcv. unihead_ops stands in only for deformable "
        "convolution and attention, NMS, soft NMS, average RoIAlign and sigmoid focal loss."
    )


get_compiling_cuda_version = get_compiler_version


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.to(wide_type(boxes))
    if offset:  # A box then includes its last row and column.
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    detections: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The kept boxes' indices. They and their decayed scores go to the top of `detections`."""
    if method == _NAIVE or len(boxes) == 0:
        kept = nms(boxes, scores, iou_threshold, offset)
        kept = kept[scores[kept] >= min_score]
        decayed = scores[kept]
    else:
        decay = cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR
        if method != _LINEAR:
            decay = cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
        rectangles = _as_fine_integers(boxes, offset).tolist()
        found, indices = cv2.dnn.softNMSBoxes(
            rectangles, scores.tolist(), min_score, iou_threshold, sigma=sigma, method=decay
        )
        kept, decayed = torch.tensor(indices, dtype=torch.int64), scores.new_tensor(found)
    detections[: len(kept)] = torch.cat([boxes[kept], decayed[:, None]], dim=1)
    return kept


def _as_fine_integers(boxes: Tensor, offset: int) -> Tensor:
    """OpenCV takes `(x, y, w, h)` in 32-bit integers, which must also hold the sum of two areas."""
    corners = boxes.double() + boxes.new_tensor([0, 0, offset, offset])
    longest = (corners[:, 2:] - corners[:, :2]).max()
    unit = torch.maximum(longest / 32_000, corners.abs().max() / 2**29).clamp_min(1e-30)
    return torchvision.ops.box_convert((corners / unit).round(), "xyxy", "xywh").int()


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
