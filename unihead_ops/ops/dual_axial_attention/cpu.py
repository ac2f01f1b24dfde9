"""Launches dual-axial attention's CPU kernels."""

from functools import partial

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._core.tensors import cast, dense, wide_type
from unihead_ops.ops.dual_axial_attention.call import BackwardCall, Call, outputs
from unihead_ops.ops.dual_axial_attention.launch import Gradients, Problem, allocator, run_backward
from unihead_ops.ops.dual_axial_attention.reference import CAB_TAPS

# A run is long enough that the rows above and below are mostly still in the cache, and short enough
# that its sum of the CAB's gradient rounds little.
_SHORTEST_RUN, _LONGEST_RUN = 64, 512


def forward(backend: Backend, call: Call) -> tuple[Tensor, Tensor]:
    real, allocate = wide_type(call.q), allocator(call)
    out, logsumexp = outputs(call, lambda like, shape, dtype=None: allocate(like, shape, real))
    fields = Problem.of(call, real)._asdict()
    taps = fields.pop("cab_taps")
    backend.launch("dual_axial_forward", **fields, out=out, logsumexp=logsumexp)
    if call.cab_weight is not None:
        cab = {"cab_taps": taps, "cab_bias": dense(call.cab_bias, real)}
        runs = _count_runs(backend, out.shape[1])
        backend.launch("dual_axial_cab_forward", **fields, **cab, out=out, runs=runs)
    return cast(out, call.q.dtype), logsumexp


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    return run_backward(call, wide_type(call.q), partial(_differentiate, backend))


def _differentiate(
    backend: Backend,
    problem: Problem,
    logsumexp: Tensor,
    grad_out: Tensor,
    grads: Gradients,
    needs_cab: bool,
) -> Tensor | None:
    fields = {**problem._asdict(), "grad_out": grad_out, "grad_v": grads.v}
    taps = fields.pop("cab_taps")
    if any(grad is not None for grad in grads):
        backend.launch(
            "dual_axial_backward", **fields, logsumexp=logsumexp, grad_q=grads.q, grad_k=grads.k
        )
    if taps is None or (grads.v is None and not needs_cab):
        return None
    batch, tokens, heads, head_size = problem.v.shape
    runs = _count_runs(backend, tokens)
    shape = (batch, runs, 2, CAB_TAPS + 1, heads * head_size)
    shares = grad_out.new_empty(shape) if needs_cab else None
    backend.launch("dual_axial_cab_backward", **fields, cab_taps=taps, cab_shares=shares, runs=runs)
    return None if shares is None else shares.flatten(0, 1)


def _count_runs(backend: Backend, tokens: int) -> int:
    rounds = max(2, -(-tokens // (_LONGEST_RUN * backend.threads)))
    return min(rounds * backend.threads, -(-tokens // _SHORTEST_RUN))
