"""Pictures of a detector's mistakes: a confusion matrix, and the worst images."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from unihead_models.common.drawing import (
    SHEET_CELL,
    SHEET_SAMPLES,
    caption_font,
    draw_objects,
    save_sheet,
)
from unihead_models.common.plotting import name_font, save_figure
from unihead_models.common.terminal import printable
from unihead_models.evaluation.outcomes import Outcomes

MAX_CONFUSED_CLASSES = 40
_MISSED, _HIT, _FALSE = 1, 3, 10  # The labels that are drawn in cyan, green and red.
_TITLE_HEIGHT = 20


def plot_confusion(outcomes: Outcomes, path: Path) -> None:
    """Plot which classes were taken for which, among the commonest."""
    dataset = outcomes.dataset
    counts = dataset.class_counts()
    labels = sorted(sorted(outcomes.labels, key=lambda n: -counts[n])[:MAX_CONFUSED_CLASSES])
    table = outcomes.confusion(labels)
    rest = "background" if len(labels) == len(outcomes.labels) else "background or other"
    names = [*(printable(dataset.classes[label])[:24] for label in labels), rest]

    side = 3.5 + 0.42 * len(names)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="detected", ylabel="labelled")
    shares = table / table.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*table.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(
            column, row, str(table[row, column]), ha="center", va="center", color=colour, size=8
        )
    font = name_font(9)
    axes.set_xticks(range(len(names)), names, parse_math=False, fontproperties=font, rotation=90)
    axes.set_yticks(range(len(names)), names, parse_math=False, fontproperties=font)
    axes.set_title(f"IoU 0.5, scores from {outcomes.threshold or 0:.3f}", size=10)
    save_figure(figure, path)


def draw_worst(outcomes: Outcomes, path: Path) -> None:
    """Draw the images with the most false detections and missed objects."""
    each = map(outcomes.of_image, range(len(outcomes.dataset)))
    mistakes = np.array([len(false) + len(missed) for _, false, missed in each])
    worst = np.argsort(-mistakes, kind="stable")[: np.clip((mistakes > 0).sum(), 1, SHEET_SAMPLES)]
    save_sheet([_picture(outcomes, index) for index in worst.tolist()], path)


def _picture(outcomes: Outcomes, index: int) -> Image.Image:
    dataset = outcomes.dataset
    hits, false, missed = outcomes.of_image(index)
    small = ImageOps.contain(dataset.image(index), (SHEET_CELL, SHEET_CELL))
    boxes = np.concatenate([false.boxes, dataset.boxes[missed], hits.boxes])
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1) * small.size / dataset.size(index)
    colours = [_FALSE] * len(false) + [_MISSED] * len(missed) + [_HIT] * len(hits)
    captions = [f"false {name} {s:.2f}" for name, s in zip(false.names, false.scores, strict=True)]
    captions += [f"missed {dataset.classes[label]}" for label in dataset.labels[missed]]
    captions += [""] * len(hits)
    drawn = draw_objects(small, boxes.reshape(-1, 4).tolist(), colours, captions)
    titled = ImageOps.expand(drawn, (0, _TITLE_HEIGHT, SHEET_CELL - drawn.width, 0), "white")
    title = f"{len(false)} false, {len(missed)} missed: {Path(dataset.files[index]).name}"
    ImageDraw.Draw(titled).text((0, 2), printable(title), fill="black", font=caption_font(12))
    return titled
