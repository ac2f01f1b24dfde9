"""Every use of PyTorch's private APIs.

Each is looked up when it is called, or is imported under a guard, so a release that drops one
cannot break `import unihead_ops`. tests/core/test_torch_private.py pins what each must do.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

Function = TypeVar("Function", bound=Callable[..., Any])

TRACED_TENSORS: tuple[type, ...]  # What stands for an ordinary tensor while a graph is traced.
try:
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    TRACED_TENSORS = FakeTensor, FunctionalTensor
except ImportError:
    TRACED_TENSORS = ()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_transforming() -> bool:
    """Whether forward-mode autograd, or one of `torch.func`'s transforms, is in force."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_intercepted() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see each operator."""
    internals = torch._C
    return bool(
        internals._len_torch_dispatch_stack()
        or internals._is_torch_function_mode_enabled()
        or internals._autograd._profiler_enabled()
        or internals._is_tracing()
        or is_transforming()
    )


def replace_during_onnx_export(name: str, replacement: Callable[..., Any]) -> None:
    """Has `torch.onnx.export` trace `replacement` where a program holds the custom operator.

    A registered decomposition would be simpler, but would also displace the fake kernel.
    """
    try:
        from torch._subclasses.functional_tensor import FunctionalTensorMode
    except ImportError:
        return

    def dispatch(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(operator, types, args, kwargs)
        with mode:
            return replacement(*args, **kwargs)

    torch.library.register_torch_dispatch(name, FunctionalTensorMode, dispatch)


def onednn_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *,
    relu: bool,
    add_to: Tensor | None,
) -> Tensor:
    """`relu(conv2d(...) + add_to)` in one pass, over any `add_to`. It is Inductor's kernel."""
    onednn, activation = torch.ops.mkldnn, "relu" if relu else None
    operands = input, weight, bias, padding, stride, dilation, groups
    if add_to is None:
        return onednn._convolution_pointwise.default(*operands, activation or "none", [], "")
    return onednn._convolution_pointwise_.binary(add_to, *operands, "add", 1.0, activation, [], "")


def gradient_metadata(node: Any) -> Sequence[Any]:
    """The shape and type of each gradient that a node of autograd's graph takes."""
    return node._input_metadata


def roi_align_gradient(*arguments: Any) -> Tensor:
    """torchvision's public function would have to run its forward pass again."""
    return torch.ops.torchvision._roi_align_backward(*arguments)


# Small maps are bound by the host, and the public forms of the rest cost microseconds.


def kernel_settings() -> tuple[Any, ...]:
    """PyTorch's settings that change which kernels a call launches."""
    internals = torch._C
    return (
        internals._get_deterministic_algorithms(),
        internals._get_fp32_precision_getter("cuda", "matmul"),
        internals._is_any_autocast_enabled(),
    )


def bare_allocator(device: torch.device) -> Callable[..., Tensor]:
    """Takes a tuple of sizes, one of strides and a type, and allocates on the current device."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, for a call that no transform is watching."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_to_each(tensors: Sequence[Tensor], number: int) -> None:
    torch._foreach_add_(list(tensors), number)


# A module's own dictionaries, which are several times quicker than its `__getattr__`.


def layers_of(module: nn.Module) -> dict[str, Any]:
    """The module's children by name, each of which could be anything."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    before = *module._forward_pre_hooks.values(), *module._backward_pre_hooks.values()
    return [*before, *module._forward_hooks.values(), *module._backward_hooks.values()]


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )
