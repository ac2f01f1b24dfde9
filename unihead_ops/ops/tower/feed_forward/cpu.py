"""The block as one kernel, where the matrix multiplications are our own, and else as steps."""

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.tensors import dense
from unihead_ops.ops.tower.feed_forward import steps
from unihead_ops.ops.tower.feed_forward.call import BackwardCall, Call, Kept, Layers, outputs
from unihead_ops.ops.tower.linear.matmul import suits_own_kernel

_PART_FROM_ROWS = 96  # Fewer would not repay a thread's own copy of the weights' gradients.


def forward(backend: Backend, call: Call) -> tuple[Tensor, ...]:
    if not suits_own_kernel(call.input, call.expand):
        return steps.forward(backend, call)
    output, *kept = outputs(call, new_buffer)
    backend.launch(
        "feed_forward_block",
        input=call.input.contiguous(),
        branch=call.branch.contiguous(),
        output=output,
        eps=call.eps,
        **_fields(Layers(*call[2:6])),
        **(Kept(*kept)._asdict() if call.keep else dict.fromkeys(Kept._fields)),
    )
    return output, *kept


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    grad_output, kept, layers, needs = (
        call.grad_output,
        Kept(*call.kept),
        Layers(*call.layers),
        call.needs,
    )
    if not suits_own_kernel(grad_output, layers.expand):
        return steps.backward(backend, call)
    parts = min(backend.threads, -(-len(grad_output) // _PART_FROM_ROWS))
    grad_input = new_buffer(grad_output, grad_output.shape) if needs[0] else None
    shares = {
        f"grad_{name}": new_buffer(x, (parts, *x.shape), grad_output.dtype)
        if need or name.endswith("bias")
        else None
        for name, x, need in zip(Layers._fields, layers, needs[1:], strict=True)
    }
    backend.launch(
        "feed_forward_block_backward",
        grad_output=grad_output.contiguous(),
        grad_input=grad_input,
        eps=0.0,
        **shares,
        **_fields(layers),
        **{name: x.contiguous() for name, x in kept._asdict().items()},
    )
    wanted = zip(shares.values(), needs[1:], strict=True)
    totals = [x.sum(0) if need and x is not None else None for x, need in wanted]
    return finish_gradients([grad_input, *totals], [grad_output, *layers])


def _fields(layers: Layers) -> dict[str, Tensor]:
    real = layers.expand.dtype
    return layers._replace(
        expand_bias=dense(layers.expand_bias, real), reduce_bias=dense(layers.reduce_bias, real)
    )._asdict()
