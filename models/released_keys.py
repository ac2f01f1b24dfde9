"""The table from our parameter names to those of the authors' checkpoints."""

import re

from unihead_models.factory import ModelName
from unihead_ops.nn import released as tower

Rules = dict[str, str]  # Regular expressions and their replacements, applied in order.

_ONE_STAGE: Rules = {
    r"^backbone\.body\.": "backbone.",
    # Swin. timm's stages open with the patch merging that closes the stage before it there.
    **{rf"layers_{n}\.downsample": f"stages.{n - 1}.downsample" for n in (1, 2, 3)},
    **{rf"^backbone\.norms\.{n}": f"backbone.norm{n + 1}" for n in (0, 1, 2)},
    r"layers_(\d)": r"stages.\1",
    r"patch_embed\.proj": "patch_embed.projection",
    r"\.attn\.": ".attn.w_msa.",
    r"mlp\.fc1": "ffn.layers.0.0",
    r"mlp\.fc2": "ffn.layers.1",
    # The pyramid and the parallel head.
    r"^neck\.lateral": "neck.lateral_convs",
    r"^neck\.output": "neck.fpn_convs",
    r"^neck\.p6": "neck.fpn_convs.3",
    r"^neck\.p7": "neck.fpn_convs.4",
    r"^tower\.class_stack": "bbox_head.cls_convs",
    r"^tower\.box_stack": "bbox_head.reg_convs",
    r"(_convs\.\d)\.norm": r"\1.gn",
    r"^scales\.factors\.(\d)": r"bbox_head.scales.\1.scale",
}
_TASKS = {"class": "cls", "box": "reg", "centerness": "centerness"}


def _predictors(prefix: str, **others: str) -> Rules:
    names = {f"{task}_predictor": f"{prefix}_{theirs}" for task, theirs in _TASKS.items()} | others
    return _ONE_STAGE | {f"^{ours}": f"bbox_head.{theirs}" for ours, theirs in names.items()}


_TSST: Rules = {
    r"^backbone\.body": "backbone.0.body",
    r"^neck\.(\d)\.conv": r"input_proj.\1.0",
    r"^neck\.(\d)\.norm": r"input_proj.\1.1",
    r"^level_embed": "transformer.level_embed",
    r"^token_projection\.0": "transformer.enc_output",
    r"^token_projection\.1": "transformer.enc_output_norm",
    r"^query_projection\.0": "transformer.pos_trans",
    r"^query_projection\.1": "transformer.pos_trans_norm",
    r"^(encoder\.\d+)\.attention\.": r"\1.self_attn.",
    r"^(encoder\.\d+)\.feed_forward_norm": r"\1.norm2",
    r"\.attention\.": ".cross_attn.",
    r"\.attention_norm": ".norm1",
    r"\.self_attention\.": ".self_attn.",
    r"\.self_attention_norm": ".norm2",
    r"\.feed_forward_norm": ".norm3",
    r"\.expand": ".linear1",
    r"\.contract": ".linear2",
    r"^encoder": "transformer.encoder.layers",
    r"^shared_decoder": "transformer.decoder.layers",
    r"^class_decoder": "transformer.decoder_c.layers",
    r"^box_decoder": "transformer.decoder_l.layers",
    r"^predictors\.(\d+)\.classifier": r"class_embed.\1",
    **{rf"^predictors\.(\d+)\.regressor\.{2 * n}": rf"bbox_embed.\1.layers.{n}" for n in range(3)},
}

RULES: dict[str, Rules] = {
    "retinanet": _predictors("retina"),
    "freeanchor": _predictors("retina"),
    "fcos": _predictors("conv"),
    "atss": _predictors("atss"),
    "gfl": _predictors("gfl"),
    "gflv2": _predictors("gfl", quality_predictor="reg_conf"),
    "reppoints": _predictors(
        "reppoints",
        class_conv="reppoints_cls_conv",
        class_predictor="reppoints_cls_out",
        first_conv="reppoints_pts_init_conv",
        first_predictor="reppoints_pts_init_out",
        refine_conv="reppoints_pts_refine_conv",
        refine_predictor="reppoints_pts_refine_out",
        log_spread="moment_transfer",
    ),
    "tsst": _TSST,
    "deformable_detr": _TSST,
}

# Entries that hold nothing learnt, or repeat others. A checkpoint may have them or not.
OPTIONAL = re.compile(
    r"(num_batches_tracked|integral\.project|relative_position_index)$"
    r"|^transformer\.decoder(_c|_l)?\.(class|bbox)_embed\."
)


def released_keys(name: ModelName, key: str) -> list[str]:
    """The released entries behind one of ours. Where there are several, ours stacks them."""
    if name.unihead and key.startswith("tower."):
        return [f"bbox_head.{theirs}" for theirs in tower.released_keys(key.removeprefix("tower."))]
    for pattern, replacement in RULES[name.family].items():
        key = re.sub(pattern, replacement, key)
    return [key]
