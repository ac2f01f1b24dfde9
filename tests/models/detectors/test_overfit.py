"""Every family learns a few real photographs by heart, from an ImageNet backbone.

UNIHEAD_TEST_DATA=… pytest -m slow -s tests/models/test_overfit.py
"""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torchmetrics.detection import MeanAveragePrecision

from tests.models.samples import real_data
from unihead_models import create_model
from unihead_models.data import load_dataset

# Three birds; a person and a tie; two giraffes. All stay over a cell wide at this size.
PHOTOGRAPHS = ("000000041888", "000000085329", "000000153299")
CLASSES = 4
HEIGHT, WIDTH = 96, 128
STEPS = {
    "retinanet_unihead_r18": 60,
    "freeanchor_unihead_r18": 60,
    "fcos_unihead_r18": 60,
    "atss_unihead_r18": 60,
    "gfl_unihead_r18": 60,
    "gflv2_unihead_r18": 60,
    "reppoints_unihead_r18": 100,
    "faster_rcnn_unihead_r18": 80,
    "mask_rcnn_unihead_r18": 80,
    "tsst_r18": 100,
    "deformable_detr_r18": 100,
}


@pytest.fixture(scope="module")
def photographs():
    dataset = load_dataset(real_data("coco"), "val")
    chosen = [i for i in range(len(dataset)) if Path(dataset.files[i]).stem in PHOTOGRAPHS]
    images, targets = map(list, zip(*(dataset[i] for i in chosen), strict=True))
    used = torch.cat([target["labels"] for target in targets]).unique()
    assert (len(images), len(used)) == (len(PHOTOGRAPHS), CLASSES)
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        images[index] = F.interpolate(image[None], (HEIGHT, WIDTH), mode="area")[0]
        masks = F.interpolate(target["masks"][None].float(), (HEIGHT, WIDTH), mode="area")[0]
        scale = torch.tensor([WIDTH / image.shape[2], HEIGHT / image.shape[1]]).repeat(2)
        targets[index] = {
            "boxes": target["boxes"] * scale,
            "labels": torch.searchsorted(used, target["labels"]),
            "masks": masks > 0.5,
        }
    return images, targets


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_overfits(name, photographs):
    images, targets = photographs
    model = create_model(name, CLASSES, pretrained_backbone=True)
    if "rcnn" in name:  # 512 regions an image would cost ten times the rest of the model.
        model.roi_heads.fg_bg_sampler.batch_size_per_image = 16 if model.needs_masks else 32
    steps = STEPS[name]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1, 3 * (1 - step / steps))
    )
    for _ in range(steps):
        sum(model(images, targets).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    with torch.no_grad():
        detections = model.eval()(images)
    for kind in ("bbox", "segm") if model.needs_masks else ("bbox",):
        if kind == "segm":
            detections = [found | {"masks": found["masks"][:, 0] > 0.5} for found in detections]
        metric = MeanAveragePrecision(iou_type=kind)
        metric.warn_on_many_detections = False
        scores = metric(detections, targets)
        print(f"\n{name} {kind}: AP {scores['map']:.3f}, AP50 {scores['map_50']:.3f}")
        assert scores["map_50"] >= 0.9
        assert scores["map"] >= 0.5
