"""Launches dual-axial attention's CPU kernels."""

from torch import Tensor

from unihead_ops._runtime import Backend
from unihead_ops.ops.dual_axial_attention.problem import CAB_TAPS, Gradients, Problem

# A thread sums the CAB's gradient over this many tokens. Fixed, so that any thread count agrees.
RUN_TOKENS = 512


def forward(
    backend: Backend, problem: Problem, cab_bias: Tensor | None, out: Tensor, logsumexp: Tensor
) -> None:
    fields = problem._asdict()
    cab_taps = fields.pop("cab_taps")
    backend.launch("dual_axial_forward", **fields, out=out, logsumexp=logsumexp)
    if cab_taps is not None:
        backend.launch(
            "dual_axial_cab_forward", **fields, cab_taps=cab_taps, cab_bias=cab_bias, out=out
        )


def backward(
    backend: Backend,
    problem: Problem,
    logsumexp: Tensor,
    grad_out: Tensor,
    grads: Gradients,
    needs_cab: bool,
) -> Tensor | None:
    """Fills `grads`. Returns the shares, `(n, 2, 10, heads·D)`, that sum to the CAB's gradient."""
    fields = {**problem._asdict(), "grad_out": grad_out, "grad_v": grads.v}
    cab_taps = fields.pop("cab_taps")
    if any(grad is not None for grad in grads):
        backend.launch(
            "dual_axial_backward", **fields, logsumexp=logsumexp, grad_q=grads.q, grad_k=grads.k
        )
    if cab_taps is None or (grads.v is None and not needs_cab):
        return None
    batch, tokens, heads, head_size = problem.v.shape
    shape = (batch, -(-tokens // RUN_TOKENS), 2, CAB_TAPS + 1, heads * head_size)
    shares = grad_out.new_empty(shape) if needs_cab else None
    backend.launch("dual_axial_cab_backward", **fields, cab_taps=cab_taps, cab_shares=shares)
    return None if shares is None else shares.flatten(0, 1)
