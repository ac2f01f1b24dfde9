"""Compares an operator's GPU kernels with its reference, before they first serve a caller.

The reference runs on the CPU in float64, on one small image, so that it depends on nothing that is
in doubt. The kernels get several numbers of copies of that image. The large batches choose the
tiles that real work does, and fill the card, which is when a race shows.

All this happens on a thread of its own, which starts with none of the caller's autocast, gradient
mode, stream, dispatch modes or tracers.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from unihead_ops._backends import verdicts
from unihead_ops._core.examples import Draw, incoming_gradients, tolerance, widened, with_gradients
from unihead_ops._core.operator import Operator
from unihead_ops._core.passes import NAMESPACE, Call, as_sequence, tensors_of
from unihead_ops._core.routes import Route
from unihead_ops._core.tensors import rounds_float32_products

# As many levels as the detectors have, so that they use the very kernels that Triton compiles here.
SIZES = [20, 28, 10, 14, 5, 7, 3, 4, 2, 2]
COPIES = (1, 4, 16, 16, 16)
QUIET_SECONDS = 2.0

_THREAD_NAME = "unihead_ops first use"
_known: dict[tuple[str, int, torch.dtype, str], str | None] = {}
_lock = threading.Lock()
_quiet_seconds_left: float | None = QUIET_SECONDS


def why_distrusted(operator: Operator, device: torch.device, dtype: torch.dtype) -> str | None:
    """None if the kernels have passed on this device. If nobody knows yet, this finds out."""
    key = operator.name, device.index, dtype, _variant(dtype)
    if key in _known:
        return _known[key]
    # While another thread compiles, the check's own backward pass comes through the dispatcher.
    if threading.current_thread().name == _THREAD_NAME:
        return None
    with _lock:
        if key not in _known:
            verdict = verdicts.Verdict(device, operator.name, str(dtype), key[3])
            if verdict.is_stored():
                _known[key] = verdict.failure
            elif torch.cuda.is_current_stream_capturing():
                return (
                    f"{operator.title} was first called while a CUDA graph was being captured, "
                    "where its kernels cannot be checked. Run one step before the capture"
                )
            else:
                _known[key] = _judge(operator, device, dtype, verdict)
    return _known[key]


def _variant(dtype: torch.dtype) -> str:
    """The settings that choose other kernels."""
    is_tf32 = dtype == torch.float32 and rounds_float32_products("cuda")
    settings = {
        "tf32": is_tf32,
        "float16 sums": torch.backends.cuda.matmul.allow_fp16_accumulation,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    return ", ".join([name for name, is_on in settings.items() if is_on])


def _judge(
    operator: Operator, device: torch.device, dtype: torch.dtype, verdict: verdicts.Verdict
) -> str | None:
    kernels = f"{operator.title}'s {dtype} kernels"
    card = torch.cuda.get_device_name(device)
    debug_mode = torch.cuda.get_sync_debug_mode()
    if debug_mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        torch.cuda.synchronize(device)  # A fault in the caller's own work must not count as ours.
        outcome = _on_new_thread(partial(worst_error, operator, device, dtype), device)
        has_faulted = _has_faulted(device)
    finally:
        if debug_mode:
            torch.cuda.set_sync_debug_mode(debug_mode)

    if (problem := outcome.exception()) is None:
        is_tf32 = "tf32" in _variant(dtype)  # Which has the digits of float16.
        error, allowed = outcome.result(), tolerance(torch.float16 if is_tf32 else dtype)
        if error <= allowed:
            return verdict.store(None)
        cause = f"gave a relative error of {error:.2g} on {card}, where {allowed:.2g} is allowed"
    elif has_faulted:
        cause = f"faulted on {card} ({_first_line(problem)})"
    else:  # A missing compiler, or a full card, may be mended before the next run.
        return f"its kernels cannot be compiled or run here ({_first_line(problem)})"
    return verdict.store(f"{kernels} {cause}. Please report this. The verdict is in {verdict.path}")


def _has_faulted(device: torch.device) -> bool:
    """A kernel's fault surfaces in whichever library calls CUDA next, and in every call after."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _first_line(problem: BaseException) -> str:
    return f"{type(problem).__name__}: {str(problem).strip().partition(chr(10))[0]}"


def _on_new_thread(work: partial[float], device: torch.device) -> Future[float]:
    global _quiet_seconds_left
    outcome: Future[float] = Future()

    def run() -> None:
        try:
            torch.cuda.set_device(device)  # A new thread starts on the first card.
            outcome.set_result(work())
        except BaseException as problem:
            outcome.set_exception(problem)

    thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
    start = time.monotonic()
    thread.start()
    thread.join(_quiet_seconds_left)
    if thread.is_alive():
        logging.getLogger(NAMESPACE).warning(
            "unihead_ops is compiling its kernels for %s, and checking them against eager PyTorch. "
            "This can take a minute, and happens once.",
            torch.cuda.get_device_name(device),
        )
        _quiet_seconds_left = None
        thread.join()
    elif _quiet_seconds_left is not None:
        _quiet_seconds_left = max(0.0, _quiet_seconds_left - (time.monotonic() - start))
    return outcome


def worst_error(operator: Operator, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of any result or gradient. NaN if nothing is computed."""
    # The caller may itself be autograd's thread for this device, which is then waiting for us.
    with torch.autograd.set_multithreading_enabled(False):
        errors = [
            error
            for example in operator.examples
            for error in _errors(operator, example, device, dtype)
        ]
    error, size = torch.stack(errors).cpu().unbind(1)
    return (error / size).max().item()


def _errors(
    operator: Operator, example: Callable[[Draw], Call], device: torch.device, dtype: torch.dtype
) -> Iterator[Tensor]:
    exact = widened(example(Draw(SIZES, dtype=dtype)), torch.float64)
    outputs = as_sequence(operator.reference(exact))
    results, gradients = with_gradients(outputs, exact, operator.differentiable)
    results, gradients, grads = (
        [x.float().to(device) for x in tensors]
        for tensors in (results, gradients, incoming_gradients(results))
    )
    routes: dict[int, Route] = {}
    for count in COPIES:
        call = example(Draw(SIZES, dtype=dtype, device=device, copies=count))
        # Of three repeats, the second is recorded as a plan, and the third replays it.
        route = routes.setdefault(count, Route(operator, operator.implementation_of(call), 1))
        ours = as_sequence(route.run(call, tensors_of(call)))
        share = partial(_shared_out, grads)
        actual = with_gradients(ours, call, operator.differentiable, share)
        if count == 1:  # Statistics, such as running values, depend on the batch's size.
            for index in range(len(outputs))[operator.differentiable :]:
                yield _error(ours[index], outputs[index].detach().float().to(device), False)
        yield from (_error(*pair, False) for pair in zip(actual[0], results, strict=True))
        yield from (_error(*pair, True) for pair in zip(actual[1], gradients, strict=True))


def _shared_out(grads: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Each copy of an image gets its share of the gradient, so the weights' gradients stay."""
    counts = [len(result) // len(grad) for result, grad in zip(results, grads, strict=True)]
    return [
        torch.cat([(grad / count).to(result.dtype)] * count)
        for grad, result, count in zip(grads, results, counts, strict=True)
    ]


def _error(actual: Tensor, expected: Tensor, is_gradient: bool) -> Tensor:
    """The norms of the worst copy's error, and of what is expected."""
    copies = actual.reshape(-1, expected.numel())
    expected = expected.flatten() / (len(copies) if is_gradient else 1)
    return torch.stack([(copies - expected).norm(dim=1).max(), expected.norm()])
