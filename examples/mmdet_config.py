"""An mmdetection config: RetinaNet on a ResNet-18, with the head of `mmdet_head.py`.

Load it with the repository's root on the Python path, which `custom_imports` searches.
"""

custom_imports = {"imports": ["examples.mmdet_head"]}
default_scope = "mmdet"

model = {
    "type": "RetinaNet",
    "data_preprocessor": {
        "type": "DetDataPreprocessor",
        "mean": [123.675, 116.28, 103.53],
        "std": [58.395, 57.12, 57.375],
        "bgr_to_rgb": True,
        "pad_size_divisor": 32,
    },
    "backbone": {"type": "ResNet", "depth": 18},
    "neck": {
        "type": "FPN",
        "in_channels": [64, 128, 256, 512],
        "out_channels": 256,
        "start_level": 1,
        "add_extra_convs": "on_input",
        "num_outs": 5,
    },
    "bbox_head": {
        "type": "UniRetinaHead",
        "num_classes": 80,
        "in_channels": 256,
        "num_dat": 2,
        "num_cit": 2,
        "loss_cls": {"type": "FocalLoss"},
        "loss_bbox": {"type": "L1Loss"},
    },
    "train_cfg": {
        "assigner": {"type": "MaxIoUAssigner", "pos_iou_thr": 0.5, "neg_iou_thr": 0.4},
        "allowed_border": -1,
        "pos_weight": -1,
    },
    "test_cfg": {
        "nms_pre": 1000,
        "score_thr": 0.05,
        "nms": {"type": "nms", "iou_threshold": 0.5},
        "max_per_img": 100,
    },
}
