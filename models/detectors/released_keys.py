"""The table from our parameter names to those of the authors' checkpoints."""

import re
from typing import NamedTuple

from unihead_ops.nn import released as tower

Rules = dict[str, str]  # Regular expressions and their replacements, applied in order.


class ReleasedForm(NamedTuple):
    """How the authors' checkpoints store a family."""

    rules: Rules
    class_layer: str  # our name for a layer whose outputs count the classes
    caffe_backbones: tuple[str, ...] = ()  # those that they trained in Caffe's style

    def keys(self, key: str, unihead: bool) -> list[str]:
        """The released entries behind one of ours. Where there are several, ours stacks them."""
        if unihead and key.startswith("tower."):
            return [f"bbox_head.{k}" for k in tower.released_keys(key.removeprefix("tower."))]
        for pattern, replacement in self.rules.items():
            key = re.sub(pattern, replacement, key)
        return [key]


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


def one_stage_form(prefix: str, **others: str) -> ReleasedForm:
    """mmdetection's form, for a head whose predictors begin with `prefix`, and its other layers."""
    names = {f"{task}_predictor": f"{prefix}_{theirs}" for task, theirs in _TASKS.items()} | others
    head = {f"^{ours}": f"bbox_head.{theirs}" for ours, theirs in names.items()}
    return ReleasedForm(_ONE_STAGE | head, "class_predictor")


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
TSST_FORM = ReleasedForm(_TSST, "predictors.0.classifier")

# Entries that hold nothing learnt, or repeat others. A checkpoint may have them or not.
OPTIONAL = re.compile(
    r"(num_batches_tracked|integral\.project|relative_position_index)$"
    r"|^transformer\.decoder(_c|_l)?\.(class|bbox)_embed\."
)
