"""The options that say which detections `predict`, `eval` and `export` report."""

from dataclasses import dataclass

from unihead_models.common.checks import check_count, check_fraction
from unihead_models.deploy.crowding import MAX_DETECTIONS
from unihead_models.deploy.detections import Classes, labels_of
from unihead_models.detectors.base import Detector
from unihead_models.storage.card import card_of


@dataclass(frozen=True)
class Controls:
    """`--threshold`, `--nms-iou`, `--max-detections` and `--classes`. None is the model's own."""

    threshold: float | None = None
    nms_iou: float | None = None
    max_detections: int | None = None
    classes: Classes | None = None

    def __post_init__(self) -> None:
        check_fraction("--threshold", self.threshold)
        check_fraction("--nms-iou", self.nms_iou)
        check_count("max_detections", self.max_detections, high=MAX_DETECTIONS)

    def limit(self, model: Detector) -> Detector:
        """Return the same layers under these controls. The caller drops scores below `threshold`.

        A detector's own floor is on the class's score alone, and so can only let more through.
        """
        floor = None if self.threshold is None else min(self.threshold, model.limits.min_score)
        labels = None if self.classes is None else labels_of(self.classes, card_of(model).classes)
        return model.with_limits(self.max_detections, floor, nms_iou=self.nms_iou, labels=labels)
