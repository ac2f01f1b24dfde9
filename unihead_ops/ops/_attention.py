"""What the two attention operators share, beyond what all operators do.

Each has a `cpu` and a `gpu` module of launch code. Its forward operator returns the result and
some statistics, and its backward operator takes `(grad_out, statistics, *the inputs, needs)`.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from unihead_ops._runtime import Backend, backend_for
from unihead_ops.ops._autograd import fake_gradients, refuse_double_backward, spread_gradients
from unihead_ops.ops._tensors import wide_type

_import_module = functools.cache(importlib.import_module)


def launch_code(operator: str, features: Tensor) -> tuple[Backend, ModuleType, torch.dtype]:
    """The backend, the operator's launch code for it, and the type in which that takes features.

    The code is imported only now, since the GPU's imports Triton.
    """
    backend = backend_for(features)
    name, dtype = ("gpu", features.dtype) if backend.is_gpu else ("cpu", wide_type(features))
    return backend, _import_module(f"unihead_ops.ops.{operator}.{name}"), dtype


def register_backward(forward: CustomOpDef, backward: CustomOpDef, tensors: int) -> None:
    """Connects the two operators. The first `tensors` inputs are differentiable."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        statistics = output[1]
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)  # Or autograd would fill a gradient for them.
        ctx.save_for_backward(statistics, *inputs[:tensors])
        ctx.options = inputs[tensors:]

    def differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return (None,) * (tensors + len(ctx.options))
        needs = list(ctx.needs_input_grad[:tensors])
        gradients = backward(grad_out, *ctx.saved_tensors, *ctx.options, needs)
        return *spread_gradients(gradients, needs), *[None] * len(ctx.options)

    def fake_backward(grad_out: Tensor, statistics: Tensor, *arguments: Any) -> list[Tensor]:
        return fake_gradients(arguments[:tensors], needs=arguments[-1])

    forward.register_autograd(differentiate, setup_context=save)
    backward.register_fake(fake_backward)
    refuse_double_backward(backward)
