"""Translates the state dicts of the UniHead authors' released code to this package's names."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

# The released code counts blocks from 1, and leaves the first CIT pair's number out.
_TOWER_PARTS = {
    r"stem": "stems.{}",
    r"Csw_block(\d+)": "dat.{}",
    r"pos_ca_cls\.proj\.0": "class_position",
    r"pos_ca_reg\.proj\.0": "box_position",
    r"cls_convs(?:_(\d+))?\.0": "class_cit.{}",
    r"reg_convs(?:_(\d+))?\.0": "box_cit.{}",
}
_FEED_FORWARD_LAYERS = {
    "norm2": "feed_forward.norm",
    "mlp.fc1": "feed_forward.expand",
    "mlp.fc2": "feed_forward.reduce",
}
_DAT_LAYERS = {"norm1": "norm", "proj": "project", **_FEED_FORWARD_LAYERS}
_CIT_LAYERS = {
    "norm1": "attention.own_norm",
    "norm1_1": "attention.other_norm",
    "attn": "attention",
    "attn.q2": "attention.query",
    "attn.kv1": "attention.own_key_value",
    "attn.kv2": "attention.other_key_value",
    "attn.proj": "attention.project",
    "norm3": "locality.norm",
    "local_mp.conv1": "locality.convs.0",
    "local_mp.conv2": "locality.convs.1",
    "local_mp.conv3": "locality.convs.2",
    "local_mp.conv4": "locality.convs.3",
    "local_mp.bn": "locality.batch_norms.0",
    "local_mp.bn2": "locality.batch_norms.1",
    "local_mp.bn3": "locality.batch_norms.2",
    "norml": "final_norm",
    **_FEED_FORWARD_LAYERS,
}


def dat_state(released: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of a `DualAxialTransformer`, from a released block's."""
    state = _rename(released, _DAT_LAYERS)
    for leaf in ("weight", "bias"):
        axes = [f"attns.{axis}.get_v.{leaf}" for axis in range(2)]
        if all(key in state for key in axes):
            both = torch.stack([state.pop(key) for key in axes])
            state[f"cab_{leaf}"] = both.squeeze(2) if leaf == "weight" else both
    return state


def cit_state(released: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of a `CrossTaskTransformer`, from a released block's."""
    state = _rename(released, _CIT_LAYERS)
    if "attention.temperature" in state:
        state["attention.temperature"] = state["attention.temperature"].flatten()
    return state


def split_tower(head: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Splits a released head's state dict, whose keys no longer start with `bbox_head.`.

    Returns:
        The state dict of a `UniHead`, and all the other entries, as they were. A key that the
        tables do not know keeps its name, so that a strict `load_state_dict` reports it.
    """
    parts: dict[str, dict[str, Tensor]] = {}
    others = {}
    for key, tensor in head.items():
        for pattern, name in _TOWER_PARTS.items():
            if match := re.match(pattern + r"\.", key):
                index = int(match[1]) - 1 if match.lastindex else 0
                parts.setdefault(name.format(index), {})[key[match.end() :]] = tensor
                break
        else:
            others[key] = tensor

    tower: dict[str, Tensor] = {}
    for name, state in parts.items():
        if name.startswith("dat."):
            state = dat_state(state)
        elif "_cit." in name:
            state = cit_state(state)
        tower |= {f"{name}.{key}": tensor for key, tensor in state.items()}
    return tower, others


def _rename(state: Mapping[str, Tensor], layers: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in state.items():
        layer, dot, leaf = key.rpartition(".")
        renamed[layers.get(layer, layer) + dot + leaf] = tensor
    return renamed


def released_keys(key: str) -> list[str]:
    """The released keys behind one key of a `UniHead`: two to stack for a CAB, otherwise one."""
    part, _, rest = key.partition(".")
    if part.endswith("_position"):
        return [f"pos_ca_{'cls' if part == 'class_position' else 'reg'}.proj.0.{rest}"]
    index, _, rest = rest.partition(".")
    number = int(index) + 1
    suffix = f"_{number}" if number > 1 else ""
    prefix, layers = {
        "stems": (f"stem{suffix}", {}),
        "dat": (f"Csw_block{number}", _DAT_LAYERS),
        "class_cit": (f"cls_convs{suffix}.0", _CIT_LAYERS),
        "box_cit": (f"reg_convs{suffix}.0", _CIT_LAYERS),
    }[part]
    if rest.startswith("cab_"):
        return [f"{prefix}.attns.{axis}.get_v.{rest.removeprefix('cab_')}" for axis in range(2)]
    layer, dot, leaf = rest.rpartition(".")
    theirs = {ours: name for name, ours in layers.items()}.get(layer, layer)
    return [f"{prefix}.{theirs}{dot}{leaf}"]
