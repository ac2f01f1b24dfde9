"""When the backbone and the transformer may read their layers' weights instead of calling them.

As in the tower, the question is asked again on every call, and nothing is kept between calls. So a
hooked, wrapped or replaced layer is called as it is, and a changed weight takes effect at once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from unihead_models.parts.layers import _widen_single_column
from unihead_ops._backends import Kernels
from unihead_ops._core.torch_private import buffers_of, has_global_hooks, hooks_of, parameters_of
from unihead_ops.nn._recognition import is_stock

_KERNELS = Kernels("cpu")


def may_fuse(x: Tensor) -> bool:
    """False under `use_backend("eager")`, and for compilers, which do better with plain layers."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and (x.is_cpu or x.is_cuda)
        and _KERNELS.why_not_wanted() is None
        and not has_global_hooks()
    )


def compute_type(x: Tensor) -> torch.dtype:
    """The type in which a convolution or a linear layer would run on `x`."""
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def has_weights(layer: Any, kind: type[nn.Module]) -> bool:
    """Whether `layer` is a stock `kind`, with an ordinary weight and bias."""
    if not is_stock(layer, kind):
        return False
    parameters = parameters_of(layer)
    return type(parameters.get("weight")) is type(parameters.get("bias")) is nn.Parameter


def is_unbiased_conv(layer: Any) -> bool:
    """Whether `layer` is a stock convolution, but for the hook of `prepare_convolutions`."""
    if not (is_stock(layer, nn.Conv2d) or _is_only_widened(layer)):
        return False
    parameters = parameters_of(layer)
    return (
        type(parameters.get("weight")) is nn.Parameter
        and parameters.get("bias", False) is None
        and layer.padding_mode == "zeros"
        and type(layer.padding) is tuple
    )


def is_frozen_norm(layer: Any) -> bool:
    """Whether `layer` is a stock BatchNorm that uses its running statistics."""
    return (
        has_weights(layer, nn.BatchNorm2d)
        and not layer.training
        and buffers_of(layer).get("running_var") is not None
    )


def _is_only_widened(layer: Any) -> bool:
    return (
        type(layer) is nn.Conv2d
        and "forward" not in layer.__dict__
        and hooks_of(layer) == [_widen_single_column]
    )
