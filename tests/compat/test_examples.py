import copy
from pathlib import Path

import pytest
import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.compat import mmdet_models

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_learns(tower, total_loss):
    """With everything else fixed, a small step of the tower's weights lowers the loss."""
    before = total_loss()
    gradients = torch.autograd.grad(before, list(tower.parameters()))
    norm = torch.nn.utils.get_total_norm(gradients)
    with torch.no_grad():
        for parameter, gradient in zip(tower.parameters(), gradients, strict=True):
            parameter -= 0.01 * gradient / norm
        assert total_loss() < before


def test_tower_in_torchvisions_retinanet():
    from examples.torchvision_retinanet import with_unihead

    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    model = with_unihead(RetinaNet(backbone, 91, min_size=64, score_thresh=0), num_classes=3)
    images = [torch.rand(3, 64, 96)]
    targets = [{"boxes": torch.tensor([[8.0, 8, 48, 56]]), "labels": torch.tensor([2])}]

    assert_learns(model.head.tower, lambda: sum(model(images, targets).values()))
    with torch.no_grad():
        (detections,) = model.eval()(images)
    assert set(detections["labels"].tolist()) == {0, 1, 2}


@pytest.mark.usefixtures("mmcv_ops")
def test_tower_as_an_mmdetection_head():
    from mmengine import Config

    config = Config.fromfile(EXAMPLES / "mmdet_config.py")
    config.model.test_cfg.score_thr = 0
    model = mmdet_models.from_config(config)
    head = model.bbox_head
    initial = copy.deepcopy(head.tower.state_dict())
    model.init_weights()
    for name, tensor in head.tower.state_dict().items():
        # Every mmdetection head zeroes whatever is named conv_offset.
        assert torch.equal(tensor, initial[name] * ("conv_offset" not in name))
    torch.testing.assert_close(head.retina_cls.bias.sigmoid().mean(), torch.tensor(0.01))

    batch = mmdet_models.batch(model, height=64, width=96)
    assert_learns(head.tower, lambda: model.parse_losses(model(**batch, mode="loss"))[0])
    with torch.no_grad():
        predictions = model.eval()(**batch, mode="predict")
    assert [len(image.pred_instances) for image in predictions] == [100, 100]
