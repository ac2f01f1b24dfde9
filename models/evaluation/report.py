"""An evaluation's figures, as a dict, as tables and as precision-recall plots."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from unihead_models.common.plotting import name_font, save_figure
from unihead_models.common.terminal import cell, counted, printable, show, show_table
from unihead_models.data.dataset import DetectionDataset
from unihead_models.deploy.crowding import COCO_LIMIT
from unihead_models.deploy.detections import Detections
from unihead_models.evaluation.coco import CocoScores, score_coco
from unihead_models.evaluation.outcomes import Outcomes
from unihead_models.evaluation.voc import score_voc

MAX_PLOTTED_CLASSES = 80
_PLOTTED_IOUS = {0: "IoU 0.5", 5: "IoU 0.75", 8: "IoU 0.9"}  # By position among COCO's ten.


class Report:
    """The scores of each image's detections on a data set."""

    def __init__(
        self,
        dataset: DetectionDataset,
        found: Sequence[Detections],
        limit: int = COCO_LIMIT,
        labels: Sequence[int] | None = None,
    ) -> None:
        """With `labels`, only those classes are scored, and `found` must have no others."""
        self._dataset, self._limit = dataset, limit
        self._labels = range(len(dataset.classes)) if labels is None else labels
        self._boxes = score_coco(dataset, found, "bbox", limit=limit, labels=labels)
        self._masks: CocoScores | None = None
        if dataset.has_masks and any(image.masks is not None for image in found):
            self._masks = score_coco(dataset, found, "segm", limit=limit, labels=labels)
        self._voc = score_voc(dataset, found) if dataset.format == "VOC" else None
        self.outcomes = Outcomes(dataset, found, self._labels)
        scored = dataset.labels[~(dataset.crowd | dataset.difficult)]
        self._objects = np.bincount(scored, minlength=len(dataset.classes)).tolist()

    def figures(self) -> dict[str, Any]:
        """Return every score as a fraction, or as None where there was nothing to find."""
        masks = self._masks.summary() if self._masks else {}
        return {
            "split": self._dataset.name,
            "images": len(self._dataset),
            "max_detections": self._limit,
            **self._boxes.summary(),
            **{f"mask_{key}": value for key, value in masks.items()},
            **self._voc_means(),
            "best_threshold": self.outcomes.threshold,
            **self.outcomes.figures(),
            "per_class": {
                self._dataset.classes[n]: self._class_figures(n) | self.outcomes.figures(n)
                for n in self._labels
            },
        }

    def show(self) -> None:
        """Print the scores of the whole split and of each class, if it has any objects."""
        if not len(self._dataset.labels):
            return
        show(f"Scores on {self._dataset.name}, {counted(len(self._dataset), 'image')}:")
        kinds = {"boxes": self._boxes, "masks": self._masks}
        summaries = {kind: scores.summary() for kind, scores in kinds.items() if scores}
        columns = ("AP", "AP50", "AP75", "APs", "APm", "APl", f"AR{self._limit}")
        rows = [(kind, *(row[key] for key in columns)) for kind, row in summaries.items()]
        show_table(("COCO", *columns), rows)
        if means := self._voc_means():
            old, new = map(cell, means.values())
            show(f"Pascal VOC mAP: {old} by the 2007 rule, {new} by the 2012 rule")
        self._show_classes(self._class_figures)
        if self.outcomes.threshold is not None:
            precision, recall, f1 = map(cell, self.outcomes.figures().values())
            threshold = math.floor(self.outcomes.threshold * 1e4) / 1e4
            show(
                f"The best F1 at IoU 0.5 is {f1}, with --threshold {threshold}: precision "
                f"{precision}, recall {recall}."
            )
            self._show_classes(self.outcomes.figures)

    def plot(self, path: Path) -> None:
        """Plot the boxes' precision against recall, for all classes and for the commonest each."""
        curves = self._boxes.curves()
        present = [label for label in range(curves.shape[2]) if curves[0, 0, label] >= 0]
        commonest = sorted(present, key=lambda label: -self._objects[label])[:MAX_PLOTTED_CLASSES]
        panels = [("all classes", present)] if len(present) > 1 else []
        panels += [(self._dataset.classes[label], [label]) for label in sorted(commonest)]
        columns = max(1, min(len(panels), max(4, math.isqrt(len(panels)))))
        rows = max(1, math.ceil(len(panels) / columns))

        figure = Figure(figsize=(max(5, 3 * columns), 2.7 * rows + 0.6), layout="constrained")
        for position, (name, labels) in enumerate(panels, start=1):
            axes = figure.add_subplot(rows, columns, position, xlim=(0, 1), ylim=(0, 1.02))
            chosen = curves[..., labels].mean(axis=2)
            for iou, caption in _PLOTTED_IOUS.items():
                axes.plot(np.linspace(0, 1, chosen.shape[1]), chosen[iou], label=caption)
            title = f"{printable(name)[:24]}: AP {chosen.mean():.3f}"
            axes.set_title(title, parse_math=False, fontproperties=name_font(10))
            axes.set(xlabel="recall", ylabel="" if (position - 1) % columns else "precision")
            axes.grid(alpha=0.3)
            if position == 1:
                figure.legend(loc="outside lower center", ncols=3, frameon=False)
        save_figure(figure, path)

    def _show_classes(self, figures: Callable[[int], dict[str, float | None]]) -> None:
        rows = [(self._dataset.classes[n], *figures(n).values()) for n in self._labels]
        show_table(("class", *figures(self._labels[0])), rows)

    def _voc_means(self) -> dict[str, float | None]:
        if self._voc is None:
            return {}
        scored = [pair for label in self._labels if (pair := self._voc[label])]
        means = np.mean(scored, axis=0).tolist() if scored else (None, None)
        return {"mAP_voc07": means[0], "mAP_voc12": means[1]}

    def _class_figures(self, label: int) -> dict[str, float | None]:
        figures = {"objects": self._objects[label], **self._boxes.average_precisions(label)}
        if self._masks:
            figures["mask_AP"] = self._masks.average_precisions(label)["AP"]
        if self._voc:
            figures["AP_voc07"], figures["AP_voc12"] = self._voc[label] or (None, None)
        return figures
