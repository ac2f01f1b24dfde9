"""`unihead train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from unihead_models.cli import parameters
from unihead_models.cli.parameters import DATA_HELP, Device, ImageSize, ModelOptions
from unihead_models.common.choices import LoggerName, Precision, Strength

DEFAULT_MODEL = "gfl_unihead_r18"
_DEMO_OPTIONS = {"num_dat": 1, "num_cit": 1}
_DEMO_EPOCHS, _DEMO_BATCH = 5, 4


def train(
    context: Context,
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
    augment: Annotated[
        Strength | None, Option(help="By default standard, or paper on data of COCO's size.")
    ] = None,
    flip: Annotated[
        bool, Option(help="Mirror half of the images. Text and left/right classes need --no-flip.")
    ] = True,
    average: Annotated[
        bool | None,
        Option(help="Save a moving average of the weights. By default, unless --augment is paper."),
    ] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many epochs with no better validation AP.")
    ] = None,
    logger: Annotated[LoggerName | None, Option(help="Also log each epoch to this.")] = None,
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
    seed: Annotated[int, Option(help="Seeds every random choice.")] = 0,
    accumulate: Annotated[
        int | None, Option(min=1, help="Split each step into this many passes, to save memory.")
    ] = None,
    device: Device = "auto",
    processes: Annotated[
        int | None,
        Option(help="Processes on this machine. By default, one for each GPU."),
    ] = None,
    precision: Annotated[
        Precision, Option(help="By default bf16 where the hardware has it.")
    ] = "auto",
    workers: Annotated[int | None, Option(help="Loader workers for each process.")] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in --out, instead of resuming it.")
    ] = False,
) -> None:
    """Train a detector. The same command resumes a run that was stopped.

    What you leave open follows the paper's recipe, scaled to the data set and the batch.
    """
    given: dict[str, Any] = context.params | {"options": parameters.parse_options(option)}
    del given["option"]

    from unihead_models.common.terminal import say
    from unihead_models.data import shapes
    from unihead_models.training.job import Job
    from unihead_models.training.train import run

    name = model or DEFAULT_MODEL
    out = out or Path("runs", name if data else "shapes")
    given.update(model=name, data=data or out / "generated-shapes", out=out)
    job = Job(**given)
    if data is None:
        say("With no --data, this run learns to find generated shapes.")
        shapes.write_shapes(job.data)
        job.options = job.options if model else _DEMO_OPTIONS | job.options
        job.epochs, job.batch_size = epochs or _DEMO_EPOCHS, batch_size or _DEMO_BATCH
        job.image_size = job.image_size or (shapes.SIDE, shapes.SIDE)
    run(job)
