"""Gives the null GPU values, for code that reads them.

Each operator first runs on the CUDA tensors, where it meets all of PyTorch's checks of devices,
types and layouts, and launches kernels that do nothing. Then the CPU runs it, on the same memory.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.null_gpu.counters import library
from unihead_ops._core.gradients import reference_gradients
from unihead_ops._core.operator import REGISTRY

aten = torch.ops.aten

# Each is a part of operators' names.
_NO_VALUES = ("empty", "_unsafe_view", "record_stream", "pin", "set_", "resize")
_SHAPED_BY_VALUES = ("nonzero", "unique", "nms", "masked_select", "repeat_interleave")
_GIVES_A_NUMBER = ("_local_scalar", "aten::equal", "allclose")
_MIXES_TYPES_ON_CUDA_ONLY = ("_norm", "convolution", "grid_sampler", "softmax_backward")
_INDEXES = ("aten::index.", "aten::index_put", "aten::_index_put")


@contextmanager
def shadowed():
    # cuDNN's and the fused attentions' operators have no CPU kernels.
    with (
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        _moving_data(True, afterwards=False),
        Shadow(),
    ):
        yield


class Shadow(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, inputs = operator.name(), tree_leaves((args, kwargs))
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if is_view or not any(map(_is_on_card, inputs)) or _names_any(name, _NO_VALUES):
            return operator(*args, **kwargs)

        if _is_masked(name, args) or _names_any(name, _SHAPED_BY_VALUES + _GIVES_A_NUMBER):
            library().null_gpu_count_wait(name.encode())
            values = _on_cpu(operator, args, kwargs)
            if operator._schema.is_mutable:
                return args[0]
            return tree_map_only(torch.Tensor, _uploaded, values)

        with _moving_data(False, afterwards=True):  # Or an operator in place could apply twice.
            results = operator(*args, **kwargs)
        values = _on_cpu(operator, args, kwargs)
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
            are_tensors = isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor)
            if are_tensors and result.shape == value.shape and not any(result is x for x in inputs):
                _alias(result).copy_(value)
        return results


@contextmanager
def _moving_data(enabled, afterwards):
    library().null_gpu_move_data(enabled)
    try:
        yield
    finally:
        library().null_gpu_move_data(afterwards)


def _on_cpu(operator, args, kwargs):
    args, kwargs = tree_map(_alias, (args, kwargs))
    if _has_only_gpu_kernels(name := operator.name().removesuffix("_backward"), operator):
        with ThreadPoolExecutor(1) as thread:  # On this one, autograd is switched off by now.
            return thread.submit(
                _gradients_by_reference, REGISTRY[name.split("::")[1]], args
            ).result()
    if operator is aten._softmax.default and args[2]:  # Its `half_to_float`.
        return operator(args[0].float(), args[1], False)
    if operator is aten.bmm.dtype_out:
        return kwargs["out"].copy_(args[0].float() @ args[1].float())
    if operator.namespace == "aten" and _names_any(operator.name(), _MIXES_TYPES_ON_CUDA_ONLY):
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        if "softmax_backward" in operator.name():
            args = (*args[:3], args[0].dtype)
    return operator(*args, **kwargs)


def _has_only_gpu_kernels(forward_name, operator):
    """For a backward pass. A forward pass takes the reference by itself."""
    if operator.namespace != "unihead_ops" or forward_name == operator.name():
        return False
    return not REGISTRY[forward_name.split("::")[1]].is_usable(torch.empty(0))


def _gradients_by_reference(operator, arguments):
    backward = operator.backward.arguments(*arguments)
    call = operator.arguments(*[getattr(backward, name) for name in operator.arguments._fields])
    if operator.backward.gradients:
        flags = dict(zip(operator.backward.gradients, backward.needs, strict=True))
    else:
        flags = {"tensors": [True] * len(call.tensors)}
    needs = call._make([flags.get(name, False) for name in call._fields])
    grads = tree_leaves(getattr(backward, f"grad_{operator.results[0]}"))
    found = tree_leaves(tuple(reference_gradients(operator.reference, call, needs, grads)))
    return [gradient for gradient in found if gradient is not None]


def _is_masked(name, args):
    if not name.startswith(_INDEXES):
        return False
    masks = [x for x in args[1] if x is not None and x.dtype in (torch.bool, torch.uint8)]
    if any(mask.is_cuda for mask in masks) and not args[0].is_cuda:
        raise RuntimeError("a mask on the GPU cannot index a tensor on the CPU")
    return bool(masks)


def _names_any(name, parts):
    return any(part in name for part in parts)


def _is_on_card(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def _alias(value):
    """A CUDA tensor's own memory as a CPU tensor, or the CPU in place of a CUDA device."""
    if not _is_on_card(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    host = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(host, *layout)


def _uploaded(tensor):
    copy = torch.empty_like(tensor, device="cuda")
    _alias(copy).copy_(tensor)
    return copy


def _widened(tensor):
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
