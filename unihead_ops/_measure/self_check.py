"""Checks each operator's kernels against eager PyTorch on this machine, and times both."""

import argparse
import json
from functools import partial
from typing import Any

import torch

from unihead_ops._backends import backend_for
from unihead_ops._backends.libraries import why_unsupported
from unihead_ops._core.examples import (
    Draw,
    both_passes,
    incoming_gradients,
    relative_error,
    tolerance,
    widened,
)
from unihead_ops._core.operator import REGISTRY, Operator
from unihead_ops._core.passes import as_sequence
from unihead_ops._measure import clocks, machine

# The pyramids of an 800×1344 image, and of one with half its sides.
GPU_SIZES = [100, 168, 50, 84, 25, 42, 13, 21, 7, 11]
CPU_SIZES = GPU_SIZES[2:]

Row = dict[str, Any]


def check(operator: Operator, device: torch.device) -> Row | None:
    """Runs an example forward and backward. None if the operator needs no kernels on `device`."""
    if device.type == "cuda":
        draw = Draw(GPU_SIZES, dtype=torch.float16, device=device, batch=2)
    else:
        draw = Draw(CPU_SIZES)
    kernels = operator.implementation_for(torch.empty(0, device=device))
    if kernels is None:
        return None
    call = operator.examples[0](draw)
    row: Row = {"operator": operator.title, "backend": "eager"}
    if reason := operator.choose(call)[1]:
        # Comparing eager with eager would check nothing. Only hardware is an excuse.
        return {**row, "reason": reason, "ok": why_unsupported(device, kernels.kind) is not None}

    results = as_sequence(operator(call))[: operator.differentiable]
    grads = incoming_gradients([result for result in results if result.numel() > 0])

    def run(forward: Any, call: Any) -> list[torch.Tensor]:
        passes = both_passes(forward, call, operator.differentiable, partial(_like, grads))
        return [*passes[0], *passes[1]]

    steps = {"fused": partial(run, operator, call), "eager": partial(run, operator.reference, call)}
    error = relative_error(steps["fused"](), run(operator.reference, widened(call, torch.float32)))
    seconds = clocks.median_seconds(steps, device, budget=0.2)
    return {
        **row,
        "backend": kernels.kind if device.type == "cuda" else backend_for(call[0]).name,
        "error": error,
        "ok": error <= tolerance(draw.dtype),
        "seconds": seconds,
        "peak_bytes": {name: clocks.peak_bytes(step, device) for name, step in steps.items()},
        "speedup": seconds["eager"] / seconds["fused"],
    }


def _like(grads: list[torch.Tensor], results: Any) -> list[torch.Tensor]:
    return [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]


def _print_machine(info: dict[str, Any]) -> None:
    print(", ".join(f"{name} {version}" for name, version in info["versions"].items()))
    print(f"kernels built: {', '.join(info['built']) or 'none'}")
    threads = f", {info['threads']} threads" if info["device"] == "cpu" else ""
    print(f"device: {info['hardware']}{threads}\n")
    print(f"{'forward + backward':<22}{'backend':<10}{'error':<9}", end="")
    print(f"{'fused':>21}{'eager':>21}{'speed-up':>10}")


def _print_row(row: Row) -> None:
    def cost(name: str) -> str:
        peak = row["peak_bytes"][name]
        memory = "?" if peak is None else f"{peak / 1e6:.0f}"
        return f"{1e3 * row['seconds'][name]:>10.2f} ms{memory:>5} MB"

    if "reason" in row:
        outcome = f"{'not checked' if row['ok'] else 'NO KERNELS'}: {row['reason']}"
    else:
        outcome = f"{row['error']:<9.0e}{cost('fused')}{cost('eager')}{row['speedup']:>9.1f}x  "
        outcome += "ok" if row["ok"] else "MISMATCH"
    print(f"{row['operator']:<22}{row['backend']:<10}{outcome}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m unihead_ops",
        description=__doc__,
        epilog="`%(prog)s run SCRIPT …` runs a script after unihead_ops.install().",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    as_json = parser.parse_args(argv).json

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    info, rows = machine.describe(device), []
    if not as_json:
        _print_machine(info)
    for operator in sorted(REGISTRY.values(), key=lambda x: (".tower." in x.package, x.title)):
        if (row := check(operator, device)) is not None:
            rows.append(row)
            if not as_json:
                _print_row(row)
    ok = all(row["ok"] for row in rows)
    if as_json:
        print(json.dumps({**info, "operators": rows, "ok": ok}, indent=2))
    return 0 if ok else 1
