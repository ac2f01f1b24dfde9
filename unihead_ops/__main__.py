"""`python -m unihead_ops`: checks each operator against its eager form here, and times both."""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import unihead_ops
from unihead_ops._measure import clocks, machine
from unihead_ops._measure.inputs import Arguments, Inputs, leaves, pyramid
from unihead_ops._runtime import backend_for, runs_fused
from unihead_ops._runtime.backend import GpuKernels

GPU_KERNELS: dict[str, GpuKernels] = {
    "deform_conv2d": "cuda",
    "ms_deform_attn": "cuda",
    "dual_axial_attention": "triton",
    "channel_attention": "triton",
}


def check(name: str, device: torch.device) -> dict[str, Any]:
    """Runs one operator forward and backward, on the maps of a typical image."""
    on_gpu = device.type == "cuda"
    inputs = Inputs(device, torch.float16 if on_gpu else torch.float32, batch=2 if on_gpu else 1)
    shapes = pyramid(*((800, 1344) if on_gpu else (400, 672)), levels=4)
    torch.manual_seed(0)
    arguments = getattr(inputs, name)(shapes if name == "ms_deform_attn" else shapes[0])
    fused, eager = getattr(unihead_ops, name), getattr(unihead_ops.reference, name)
    grad_output = torch.randn_like(fused(**arguments))

    def results(function: Callable[..., Tensor], arguments: Arguments) -> list[Tensor]:
        output = function(**arguments)
        return [output, *torch.autograd.grad(output, leaves(arguments), grad_output.to(output))]

    steps = {"fused": lambda: results(fused, arguments), "eager": lambda: results(eager, arguments)}
    in_float32 = {key: _widened(value) for key, value in arguments.items()}
    error = clocks.relative_error(steps["fused"](), results(eager, in_float32))
    seconds = clocks.median_seconds(steps, device, budget=0.5)
    memory = {form: clocks.peak_bytes(step, device) for form, step in steps.items()}
    return {
        "operator": name,
        "backend": _backend_name(grad_output, GPU_KERNELS[name]),
        "error": error,
        "ok": error <= clocks.tolerance(inputs.dtype),
        "seconds": seconds,
        "peak_bytes": memory,
        "speedup": seconds["eager"] / seconds["fused"],
    }


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _backend_name(features: Tensor, gpu_kernels: GpuKernels) -> str:
    if not runs_fused(features, gpu_kernels):
        return "eager"
    return gpu_kernels if features.is_cuda else backend_for(features).name


def _print_machine(info: dict[str, Any]) -> None:
    print(", ".join(f"{name} {version}" for name, version in info["versions"].items()))
    print(f"kernels built: {', '.join(info['built']) or 'none'}")
    threads = f", {info['threads']} threads" if info["device"] == "cpu" else ""
    print(f"device: {info['hardware']}{threads}\n")
    print(f"{'forward + backward':<22}{'backend':<10}{'error':<9}", end="")
    print(f"{'fused':>21}{'eager':>21}{'speed-up':>10}")


def _print_row(row: dict[str, Any]) -> None:
    def cost(form: str) -> str:
        peak = row["peak_bytes"][form]
        memory = "?" if peak is None else f"{peak / 1e6:.0f}"
        return f"{1e3 * row['seconds'][form]:>10.2f} ms{memory:>5} MB"

    print(
        f"{row['operator']:<22}{row['backend']:<10}{row['error']:<9.0e}{cost('fused')}"
        f"{cost('eager')}{row['speedup']:>9.1f}x  {'ok' if row['ok'] else 'MISMATCH'}",
        flush=True,
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m unihead_ops", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    as_json = parser.parse_args(argv).json

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    info, rows = machine.describe(device), []
    if not as_json:
        _print_machine(info)
    for name in GPU_KERNELS:
        rows.append(check(name, device))
        if not as_json:
            _print_row(rows[-1])
    ok = all(row["ok"] for row in rows)
    if as_json:
        print(json.dumps({**info, "operators": rows, "ok": ok}, indent=2))
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
