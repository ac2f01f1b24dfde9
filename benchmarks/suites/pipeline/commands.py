"""Start-up and each command, as a new process. Nothing else does the same work."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import OURS, Benchmark, Contender, Settings, sizes
from benchmarks.suites.pipeline.synthetic import SyntheticSplit

MODEL = "gfl_unihead_r18"
SMALL_TOWER = ("--option", "num_dat=1", "--option", "num_cit=1")
IMAGES = 8


def start_up(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    imports = {
        OURS: partial(_process, ["-c", "import unihead_ops"]),
        "import torch": partial(_process, ["-c", "import torch"], is_peer=False),
    }
    yield _benchmark("import unihead_ops", "start-up", imports)
    yield _benchmark("unihead --help", "start-up", {OURS: partial(_unihead, ["--help"])})


def commands(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    height, width = (max(side // 5, sizes.SMALLEST_IMAGE_SIDE) for side in settings.image_size)
    data, run = folder / "data", folder / "run"
    _, val = (SyntheticSplit(data, IMAGES, (height, width), name) for name in ("train", "val"))
    size, device = ["--image-size", height, width], ["--device", settings.device.type]
    recipe = ["--epochs", 1, "--batch-size", 2, "--from-scratch", *size, *device, *SMALL_TOWER]
    train = ["train", MODEL, "--data", data, "--out", run, *recipe]

    def prepare(arguments: Sequence[object]) -> Contender:
        if arguments[1] == run and not run.exists():  # `--match` left training out.
            _unihead(train).forward()
        return _unihead(arguments)

    lines: list[Sequence[object]] = [
        ["data", data],
        ["flops", MODEL, *size, *SMALL_TOWER],
        train,
        ["predict", run, val.images, "--out", folder / "pictures", *device],
        ["eval", run, "--data", data, *device],
        ["export", run, folder / "model.onnx"],
    ]
    case = f"{MODEL}, {sizes.label(IMAGES, (height, width))}"
    for line in lines:
        yield _benchmark(f"unihead {line[0]}", case, {OURS: partial(prepare, line)})


def _unihead(arguments: Sequence[object]) -> Contender:
    return _process(["-m", "unihead_models", *arguments])


def _process(arguments: Sequence[object], is_peer: bool = True) -> Contender:
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}

    def run() -> list[Tensor]:
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
        return [torch.tensor(done.returncode)]

    return Contender(run, is_peer=is_peer)


def _benchmark(
    work: str, case: str, contenders: Mapping[str, Callable[[], Contender]]
) -> Benchmark:
    return Benchmark(
        work, case, contenders, OURS, ("forward",), False, can_capture=False, is_process=True
    )
