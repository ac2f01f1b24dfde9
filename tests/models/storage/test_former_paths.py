"""Detectors that 034dce4 pickled whole. The list is what its files of every family refer to."""

import pickle

import pytest

PICKLED = {
    "backbones.resnet": "ResNet",
    "backbones.swin": "Swin _PadThenShiftBlock",
    "detectors.atss": "ATSS",
    "detectors.fcos": "FCOS",
    "detectors.freeanchor": "FreeAnchor",
    "detectors.gfl": "GFL GFLv2",
    "detectors.rcnn": "FasterRCNN MaskRCNN UniHeadRPNHead _Float32Anchors _match_weights "
    "_widen_outputs",
    "detectors.reppoints": "RepPoints",
    "detectors.retinanet": "RetinaNet",
    "detectors.tsst": "DeformableDETR TSST",
    "inputs": "Normalization",
    "layers": "LevelScales _widen_single_column",
    "necks": "FeaturePyramid",
    "towers": "ParallelTower",
    "transformer.layers": "DecoderLayer EncoderLayer Predictor _AddAndNorm",
    "weights": "ModelCard",
}


@pytest.mark.parametrize("module", PICKLED)
def test_every_pickled_name_is_todays_object(module):
    for name in PICKLED[module].split():
        found = pickle.loads(f"cunihead_models.{module}\n{name}\n.".encode())
        assert found.__name__ == name
        assert found is pickle.loads(pickle.dumps(found))
        assert not found.__module__.startswith("unihead_models.transformer")  # A second copy.
