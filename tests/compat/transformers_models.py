"""Real transformers models, tiny and with random weights."""

import torch
import transformers

from tests.compat.checks import randomize

DETR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 5,
    "num_labels": 3,
    "dropout": 0.0,
}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "embedding_size": 8}
REAL_TIME_DETR = DETR | {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [8, 16, 16],
    "decoder_in_channels": [32] * 3,
}
SEGMENTER = {
    "mask_feature_size": 32,
    "hidden_dim": 32,
    "encoder_feedforward_dim": 32,
    "dim_feedforward": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "num_attention_heads": 2,
    "num_queries": 5,
}


def resnet(first_stage=2, config=transformers.ResNetConfig):
    return config(**STAGES, layer_type="basic", out_indices=list(range(first_stage, 5)))


def deformable_detr(**options):
    config = transformers.DeformableDetrConfig(backbone_config=resnet(), **DETR, **options)
    return transformers.DeformableDetrForObjectDetection(config)


def grounding_dino():
    text = transformers.BertConfig(
        vocab_size=128, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config = transformers.GroundingDinoConfig(backbone_config=resnet(), text_config=text, **DETR)
    return transformers.GroundingDinoModel(config)


def real_time_detr(family, **options):
    backbone = resnet(config=transformers.RTDetrResNetConfig)
    config = getattr(transformers, f"{family}Config")
    model = getattr(transformers, f"{family}ForObjectDetection")
    return model(config(backbone_config=backbone, **REAL_TIME_DETR, **options))


def mask2former():
    config = transformers.Mask2FormerConfig(backbone_config=resnet(1), feature_size=32, **SEGMENTER)
    return transformers.Mask2FormerForUniversalSegmentation(config)


def oneformer():
    config = transformers.OneFormerConfig(
        backbone_config=resnet(1), conv_dim=32, mask_dim=32, task_seq_len=4, **SEGMENTER
    )
    return transformers.OneFormerForUniversalSegmentation(config)


MODELS = {
    "deformable_detr": deformable_detr,
    "deformable_detr_two_stage": lambda: deformable_detr(
        two_stage=True, with_box_refine=True, two_stage_num_proposals=5
    ),
    "grounding_dino": grounding_dino,
    "rt_detr": lambda: real_time_detr("RTDetr"),
    "rt_detr_v2": lambda: real_time_detr("RTDetrV2", decoder_offset_scale=0.7),
    "d_fine": lambda: real_time_detr("DFine", decoder_n_points=[3, 6, 2]),
    "mask2former": mask2former,
    "oneformer": oneformer,
}


def build(name):
    torch.manual_seed(0)
    model = randomize(MODELS[name]()).eval()
    # On untrained running statistics, RT-DETR's features fade until attention has no effect.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
    return model


def inputs_for(name, dtype=torch.float32, height=64, width=96):
    """Two images, of which the second is padded."""
    generator = torch.Generator().manual_seed(1)
    inputs = {
        "pixel_values": torch.randn(2, 3, height, width, generator=generator, dtype=dtype),
        "pixel_mask": torch.ones(2, height, width, dtype=torch.long),
    }
    inputs["pixel_mask"][1, :, -32:] = 0
    if name == "grounding_dino":
        inputs["input_ids"] = torch.tensor([[101, 7, 9, 102]] * 2)
    if name == "oneformer":
        inputs["task_inputs"] = torch.randn(2, 4, generator=generator, dtype=dtype)
    return inputs
