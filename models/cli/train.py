"""`unihead train`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from unihead_models.cli import parameters
from unihead_models.cli.parameters import DATA_HELP, Device, ImageSize, ModelOptions
from unihead_models.errors import UserError

DEFAULT_MODEL = "gfl_unihead_r18"
MAX_PROCESSES = MAX_WORKERS = 128
_DEMO_OPTIONS = {"num_dat": 1, "num_cit": 1}
_DEMO_EPOCHS, _DEMO_BATCH = 5, 4


def train(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help=f"See `unihead models`. The default is {DEFAULT_MODEL}."),
    ] = None,
    data: Annotated[Path | None, Option(help=f"{DATA_HELP} Without it: generated shapes.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. The default is runs/MODEL.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the training set.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Images in a step, over all processes and accumulation.")
    ] = None,
    image_size: ImageSize = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    weights: Annotated[
        Path | None, Option(help="Fine-tune a run, a weights file or the authors' checkpoint.")
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Use no ImageNet weights, and freeze nothing.")
    ] = False,
    option: ModelOptions = None,
    train_split: Annotated[str | None, Option(help="The split to train on.")] = None,
    val_split: Annotated[str | None, Option(help="The split to validate on.")] = None,
    images: parameters.Images = None,
    format: parameters.Format = None,
    orientation: parameters.Orientation = None,
    keep_crowds: parameters.KeepCrowds = False,
    max_detections: parameters.MaxDetections = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds every random choice.")] = 0,
    accumulate: Annotated[
        int | None, Option(min=1, help="Split each step into this many passes, to save memory.")
    ] = None,
    device: Device = "auto",
    processes: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_PROCESSES,
            help="Processes on this machine. By default, one for each GPU.",
        ),
    ] = None,
    precision: Annotated[
        Literal["auto", "32", "bf16", "16"], Option(help="By default mixed on CUDA, or else 32.")
    ] = "auto",
    workers: Annotated[
        int | None, Option(min=0, max=MAX_WORKERS, help="Loader workers for each process.")
    ] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in --out, instead of resuming it.")
    ] = False,
) -> None:
    """Train a detector. The same command resumes a run that was stopped.

    What you leave open follows the paper's recipe, scaled to the data set and the batch.
    """
    options, sides = parameters.parse_options(option), parameters.short_and_long(image_size)
    if lr is not None and not 0 < lr < float("inf"):
        raise UserError(f"--lr must be above 0, and is {lr}.")
    name = model or DEFAULT_MODEL

    from unihead_models.common.terminal import say
    from unihead_models.data import DataOptions, shapes
    from unihead_models.detectors.factory import parse_name
    from unihead_models.training import train as training
    from unihead_models.training.job import Job
    from unihead_models.training.machine import Machine

    parse_name(name)  # A mistyped name fails before any time goes into the data.
    machine = Machine.detect(device, processes, precision, workers, compile)
    out = out or Path("runs", name if data else "shapes")
    if data is None:
        data = out / "generated-shapes"
        say("With no --data, this run learns to find generated shapes.")
        shapes.write_shapes(data)
        options = options if model else _DEMO_OPTIONS | options
        epochs, batch_size = epochs or _DEMO_EPOCHS, batch_size or _DEMO_BATCH
        sides = sides or (shapes.SIDE, shapes.SIDE)
    job = Job(
        model=name,
        data=data,
        out=out,
        reading=DataOptions(images, orientation, keep_crowds, format),
        train_split=train_split,
        val_split=val_split,
        options=options,
        weights=weights,
        from_scratch=from_scratch,
        epochs=epochs,
        batch_size=batch_size,
        accumulate=accumulate,
        image_size=sides,
        learning_rate=lr,
        max_detections=max_detections,
        seed=seed,
        overwrite=overwrite,
    )
    training.train(job, machine)
