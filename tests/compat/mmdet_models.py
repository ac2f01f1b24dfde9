"""mmdetection's own configs, shrunk. Needs the `mmcv_ops` fixture."""

from importlib.resources import files

import torch

from tests.compat.checks import randomize

WIDTH = 32
BACKBONE = {
    "backbone.base_channels": 2,
    "backbone.stem_channels": 8,
    "backbone.init_cfg": None,
    "backbone.frozen_stages": -1,
}
FPN = {"neck.in_channels": [8, 16, 32, 64], "neck.out_channels": WIDTH}
DENSE_HEAD = {
    "bbox_head.in_channels": WIDTH,
    "bbox_head.feat_channels": WIDTH,
    "bbox_head.stacked_convs": 2,
    "bbox_head.num_classes": 3,
}
# mmdetection's DINO fixes the width of its position encoding, so these keep 256 channels.
TRANSFORMER = {
    "neck.in_channels": [16, 32, 64],
    "num_queries": 6,
    "encoder.num_layers": 1,
    "decoder.num_layers": 2,
    "encoder.layer_cfg.ffn_cfg.feedforward_channels": 16,
    "decoder.layer_cfg.ffn_cfg.feedforward_channels": 16,
    "bbox_head.num_classes": 3,
    "test_cfg.max_per_img": 6,
}
RCNN = {
    "rpn_head.in_channels": WIDTH,
    "rpn_head.feat_channels": WIDTH,
    "roi_head.bbox_roi_extractor.out_channels": WIDTH,
    "roi_head.bbox_head.in_channels": WIDTH,
    "roi_head.bbox_head.fc_out_channels": WIDTH,
    "roi_head.bbox_head.num_classes": 3,
    "train_cfg.rpn_proposal.max_per_img": 16,
    "test_cfg.rpn.max_per_img": 16,
}
DYHEAD = {
    "neck.0.in_channels": [8, 16, 32, 64],
    "neck.0.out_channels": WIDTH,
    "neck.1.in_channels": WIDTH,
    "neck.1.out_channels": WIDTH,
    "neck.1.num_blocks": 1,
    "bbox_head.stacked_convs": 0,
}

MODELS = {
    "dcn_resnet": ("dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py", FPN | RCNN),
    "vfnet": ("vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco.py", FPN | DENSE_HEAD),
    "dyhead": ("dyhead/atss_r50_fpn_dyhead_1x_coco.py", DENSE_HEAD | DYHEAD),
    "deformable_detr": ("deformable_detr/deformable-detr_r50_16xb2-50e_coco.py", TRANSFORMER),
    "dino": (
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
        TRANSFORMER | {"dn_cfg.group_cfg.num_dn_queries": 4},
    ),
}


def build(name):
    return randomize(from_config(shrunk_config(name)))


def shrunk_config(name):
    from mmengine import Config

    path, changes = MODELS[name]
    config = Config.fromfile(files("mmdet") / ".mim" / "configs" / path)
    config.merge_from_dict({f"model.{key}": value for key, value in (BACKBONE | changes).items()})
    return config


def from_config(config):
    from mmdet.registry import MODELS as REGISTRY
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
    torch.manual_seed(0)
    return REGISTRY.build(config.model)


def batch(model, height=160, width=192):
    """Two images with an object each, of which the second is padded."""
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    generator = torch.Generator().manual_seed(1)
    images, samples = [], []
    for label, shape in enumerate([(height, width), (height, width - 32)]):
        sample = DetDataSample(
            metainfo={"img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
        )
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([[5.0, 7.0, 0.7 * width, 0.8 * height]]),
            labels=torch.tensor([label]),
        )
        images.append(torch.randint(256, (3, *shape), generator=generator, dtype=torch.uint8))
        samples.append(sample)
    return model.data_preprocessor({"inputs": images, "data_samples": samples}, True)
