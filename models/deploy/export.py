"""`unihead export`: a detector as one ONNX file, checked against PyTorch before it is written."""

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor

from unihead_models.common.files import check_writable, write_bytes
from unihead_models.common.terminal import say
from unihead_models.data.shapes import draw_shapes
from unihead_models.data.transforms import resize_image
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import card_of

Outputs = Sequence[np.ndarray]  # boxes, scores and labels

_SCORE_TOLERANCE = 1e-3
_BOX_TOLERANCE = 0.1  # pixels
# Rounding can tip a detection across the score threshold, a top-k cut or NMS's overlap.
_BORDERLINE_SHARE = 0.05


def export_onnx(
    model: Detector, path: Path, sample: Image.Image | None = None, threshold: float | None = None
) -> None:
    """Write a graph from a `(3, H, W)` image of any size to its `boxes`, `scores` and `labels`.

    Nothing is written unless ONNX Runtime agrees with PyTorch on `sample`, at two sizes.
    """
    card = card_of(model)
    if not model.exports_to_onnx:
        raise UserError(f"{card.name} cannot be exported: only one-stage detectors and TSST can.")
    if path.suffix.lower() != ".onnx":
        raise UserError(f"The file's name must end in .onnx, and {path} does not.")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"Exporting needs more packages. Run: pip install {' '.join(missing)}")
    check_writable(path)

    from unihead_models.deploy.tracing import Detect, trace

    say(f"Exporting {card.name}.")
    start = time.monotonic()

    def announce(stage: str) -> None:
        say(f"{time.monotonic() - start:4.0f} s  {stage}")

    detect = Detect(model, threshold).eval()
    try:
        contents = trace(detect, replace(card, seen=None).header(), announce)
    except torch.onnx.OnnxExporterError as error:  # Some of timm's backbones fix the image's size.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export {card.name} to ONNX: {reason}") from error
    announce("Checking it in ONNX Runtime")
    short, long = card.image_size
    pixels = pil_to_tensor(sample or draw_shapes(Random(0))[0])
    images = [resize_image(pixels, side, long) / 255 for side in (short, short * 3 // 4 + 1)]
    matched, total = _compare(detect, contents, images)
    if matched < total * (1 - _BORDERLINE_SHARE):
        raise UserError(
            f"ONNX Runtime agrees with PyTorch on only {matched} of {total} detections, so {path} "
            "was not written."
        )
    write_bytes(path, contents)
    if total:
        say(f"Wrote {path}. ONNX Runtime agrees with PyTorch on {matched} of {total} detections.")
    else:
        say(
            f"Wrote {path}. It runs, but neither it nor PyTorch finds anything in the test "
            "picture, so no values were compared. Pass --image with a picture of your objects."
        )


def count_matches(expected: Outputs, actual: Outputs) -> int:
    """Count the detections that the two have in common, in any order."""
    (boxes, scores, labels), (other_boxes, other_scores, other_labels) = expected, actual
    same = (
        (labels[:, None] == other_labels)
        & (np.abs(scores[:, None] - other_scores) <= _SCORE_TOLERANCE)
        & (np.abs(boxes[:, None] - other_boxes) <= _BOX_TOLERANCE).all(axis=2)
    )
    return int(min(same.any(axis=0).sum(), same.any(axis=1).sum()))


@torch.no_grad()
def _compare(detect: nn.Module, contents: bytes, images: Sequence[Tensor]) -> tuple[int, int]:
    """Return how many detections agree, and how many there are."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    matched = total = 0
    for image in images:
        expected = [output.numpy() for output in detect(image)]
        actual = session.run(None, {"image": image.contiguous().numpy()})
        matched += count_matches(expected, actual)
        total += max(len(expected[0]), len(actual[0]))
    return matched, total
