"""Opening the model that a command's options describe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unihead_models.common.checks import check_choice, short_and_long
from unihead_models.common.choices import Device
from unihead_models.common.devices import choose_device
from unihead_models.detectors.base import Detector, sharing_layers
from unihead_models.errors import UserError
from unihead_models.storage import weights
from unihead_models.storage.card import with_card


def open_model(
    run: Path | Detector,
    name: str | None = None,
    options: Mapping[str, Any] | None = None,
    image_size: tuple[int, int] | None = None,
    device: Device = "cpu",
    own_classes: Sequence[str] = (),
) -> Detector:
    """Load RUN, by --model, --option, --image-size and --device. An open one stays where it is."""
    check_choice("--device", device, Device)
    sides, target = short_and_long(image_size), choose_device(device)
    if isinstance(run, Detector):
        if name or options or device != "auto":
            raise UserError(
                "model, options and device are for weights on disk, not for a detector."
            )
        model = sharing_layers(run)
    elif options and (name is None or weights.is_ours(run)):
        raise UserError("--option is for the authors' checkpoints. Our weights store their own.")
    elif name is None:
        model = weights.load(run).to(target)
    else:
        model = weights.load_checkpoint(run, name, options or {}, own_classes).to(target)
    return with_card(model, image_size=sides) if sides else model
