"""Checks the contenders of one benchmark against each other, and then times them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness.inputs import Inputs
from unihead_ops._core import examples
from unihead_ops._measure import clocks

OURS = "ours"
# torchvision launches on the default stream, so a capture would silently leave its kernels out.
_ON_THE_DEFAULT_STREAM = ("torchvision", "eager + torchvision", "compiled")
_RANDOM_SHARE_OF_BUDGET = 0.25  # There are hundreds of random cases.
# "step" calls a contender with gradients on, and leaves any backward pass to it.
Pass = Literal["forward", "forward+backward", "step"]


@dataclass(frozen=True)
class Settings:
    """What the command line chose."""

    device: torch.device
    dtype: torch.dtype
    seed: int = 0
    random_cases: int = 0
    image_size: tuple[int, int] = (800, 1344)
    budget: float = 0.5
    compiled: bool = False  # Whether `torch.compile` of a peer joins in, which takes minutes.

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def pixels(self) -> int:
        """The largest random sizes follow from this."""
        return self.image_size[0] * self.image_size[1]

    def inputs(self, batch: int | None = None) -> Inputs:
        return Inputs(self.device, self.dtype, batch or (2 if self.on_gpu else 1))

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)


@dataclass(frozen=True)
class Contender:
    forward: Callable[[], Sequence[Tensor]]
    leaves: Sequence[Tensor] = ()  # Without any, it sits out the backward pass.
    is_peer: bool = True  # A yardstick does other work, so it is neither checked nor raced.


@dataclass(frozen=True)
class Benchmark:
    work: str
    case: str
    # Each is built when its turn comes, and may fail to import. OURS must be among them.
    contenders: Mapping[str, Callable[[], Contender]]
    oracle: str = "eager"  # OURS, where nothing else does the same work.
    passes: Sequence[Pass] = ("forward", "forward+backward")
    is_standard: bool = True  # Goals are judged on these, and not on seeded random sizes.
    tolerance: float | None = None  # Of our outputs; by default, an operator's.
    can_capture: bool = True  # Whether to time it as a CUDA graph too.
    is_process: bool = False  # It runs once, and its memory and FLOPs are out of sight.

    @property
    def name(self) -> str:
        return f"{self.work}: {self.case}"


class MismatchError(AssertionError):
    """Our values differ from the oracle's, so there is nothing worth timing."""


def measure(benchmark: Benchmark, settings: Settings) -> list[dict[str, Any]]:
    """One row of results for each pass."""
    contenders, absent = _build(benchmark)
    return [
        _measure_pass(benchmark, contenders, absent, name, settings) for name in benchmark.passes
    ]


def _build(benchmark: Benchmark) -> tuple[dict[str, Contender], dict[str, str]]:
    contenders: dict[str, Contender] = {}
    absent: dict[str, str] = {}
    for name, build in benchmark.contenders.items():
        with _excusing(name, benchmark, absent):
            contenders[name] = build()
    return contenders, absent


@contextlib.contextmanager
def _excusing(name: str, benchmark: Benchmark, absent: dict[str, str]) -> Iterator[None]:
    """Lists a peer that fails, with its reason. Our own failure, or the oracle's, ends the run."""
    try:
        yield
    except Exception as error:
        if name in (OURS, benchmark.oracle):
            raise
        not_installed = isinstance(error, ModuleNotFoundError)
        absent[name] = "not installed" if not_installed else f"fails: {type(error).__name__}"
        if not not_installed:
            print(f"{name}: {error}"[:500])


def _measure_pass(
    benchmark: Benchmark,
    contenders: Mapping[str, Contender],
    not_built: Mapping[str, str],
    pass_name: Pass,
    settings: Settings,
) -> dict[str, Any]:
    absent = dict(not_built)
    steps: dict[str, clocks.Step] = {}
    outputs: dict[str, Sequence[Tensor]] = {}
    seconds: dict[str, float] = {}
    for name, contender in contenders.items():
        if pass_name != "forward+backward" or contender.leaves:
            with _excusing(name, benchmark, absent):
                start = time.perf_counter()
                outputs[name], steps[name] = warm_up(contender, pass_name)
                seconds[name] = time.perf_counter() - start

    errors = {
        name: examples.relative_error(outputs[name], outputs[benchmark.oracle])
        for name in steps
        if contenders[name].is_peer
    }
    if not errors[OURS] <= (benchmark.tolerance or 2 * examples.tolerance(settings.dtype)):
        raise MismatchError(f"{benchmark.name}: our error is {errors[OURS]:.2g}")
    moved = sum(tensor.nbytes for tensor in (*contenders[OURS].leaves, *outputs[OURS]))
    del outputs

    budget = settings.budget * (1 if benchmark.is_standard else _RANDOM_SHARE_OF_BUDGET)
    memory: dict[str, int | None] = {}
    if not benchmark.is_process:
        seconds = clocks.median_seconds(steps, settings.device, budget)
        # Last, since it empties the allocators, which the warm-up has filled.
        memory = {name: clocks.peak_bytes(step, settings.device) for name, step in steps.items()}
    replays = _captured(steps) if settings.on_gpu and benchmark.can_capture else {}
    graph_seconds = clocks.median_seconds(replays, settings.device, budget)
    return {
        "work": benchmark.work,
        "case": benchmark.case,
        "standard": benchmark.is_standard,
        "pass": pass_name,
        "flops": 0 if benchmark.is_process else _flops(steps[OURS]),
        "bytes": moved * (1 if pass_name == "forward" else 2),
        "absent": absent,
        "contenders": {
            name: {
                "seconds": seconds[name],
                "graph_seconds": graph_seconds.get(name),
                "peak_bytes": memory.get(name),
                "error": errors.get(name),
                "peer": name != OURS and contenders[name].is_peer,
            }
            for name in steps
        },
    }


def warm_up(contender: Contender, pass_name: Pass) -> tuple[Sequence[Tensor], clocks.Step]:
    """The contender's outputs, and the step to time, which has then run once."""

    def forward() -> Sequence[Tensor]:
        with torch.set_grad_enabled(pass_name != "forward"):
            return contender.forward()

    def backward(outputs: Sequence[Tensor]) -> object:
        return torch.autograd.grad(outputs, contender.leaves, grad_outputs, allow_unused=True)

    outputs = forward()
    detached = [output.detach() for output in outputs]
    if pass_name != "forward+backward":
        return detached, forward
    grad_outputs = [torch.randn_like(output) for output in detached]
    backward(outputs)
    return detached, lambda: backward(forward())


def _flops(step: clocks.Step) -> int:
    """The counter's hooks make fused modules take their plain form, so those are what it counts."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return int(counter.get_total_flops())


def _convolution_backward_flops(
    grad_output: torch.Size, input: torch.Size, weight: torch.Size, *options: Any, **_: Any
) -> int:
    """PyTorch's own formula counts a grouped convolution's weight gradient as if it were dense."""
    is_transposed, needs = options[4], options[7]
    outputs = math.prod(input if is_transposed else grad_output)
    return 2 * outputs * math.prod(weight[1:]) * sum(needs[:2])


def _captured(steps: Mapping[str, clocks.Step]) -> dict[str, clocks.Step]:
    """A CUDA graph's replay for each step that can be captured."""
    replays: dict[str, clocks.Step] = {}
    for name, step in steps.items():
        if name in _ON_THE_DEFAULT_STREAM:
            continue
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream), _forbidding_synchronisation():
                step()  # Finding out here is safer than breaking off a capture.
            with torch.cuda.graph(graph, stream=stream):
                step()
        except RuntimeError as error:
            print(f"{name} cannot be captured: {error}"[:300])
        else:
            replays[name] = graph.replay
        torch.cuda.synchronize()
    return replays


@contextlib.contextmanager
def _forbidding_synchronisation() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
