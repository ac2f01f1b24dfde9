"""The keys under which the UniHead authors' released code stores the tower and its blocks.

Each of our tensors is its released tensors, stacked and reshaped. Only a CAB has more than one.
"""

_FEED_FORWARD_LAYERS = {
    "feed_forward.norm": "norm2",
    "feed_forward.expand": "mlp.fc1",
    "feed_forward.reduce": "mlp.fc2",
}
_DAT_LAYERS = {"norm": "norm1", "qkv": "qkv", "project": "proj", **_FEED_FORWARD_LAYERS}
_CIT_LAYERS = {
    "attention": "attn",
    "attention.own_norm": "norm1",
    "attention.other_norm": "norm1_1",
    "attention.query": "attn.q2",
    "attention.own_key_value": "attn.kv1",
    "attention.other_key_value": "attn.kv2",
    "attention.project": "attn.proj",
    "locality.norm": "norm3",
    "locality.convs.0": "local_mp.conv1",
    "locality.convs.1": "local_mp.conv2",
    "locality.convs.2": "local_mp.conv3",
    "locality.convs.3": "local_mp.conv4",
    "locality.batch_norms.0": "local_mp.bn",
    "locality.batch_norms.1": "local_mp.bn2",
    "locality.batch_norms.2": "local_mp.bn3",
    "final_norm": "norml",
    **_FEED_FORWARD_LAYERS,
}
_POSITIONS = {"class_position": "pos_ca_cls.proj.0", "box_position": "pos_ca_reg.proj.0"}


def released_keys(key: str) -> list[str]:
    """The released keys behind one key of a `UniHead`, without their `bbox_head.` prefix."""
    part, _, rest = key.partition(".")
    if part in _POSITIONS:
        return [f"{_POSITIONS[part]}.{rest}"]
    index, _, rest = rest.partition(".")
    # The released code counts from 1, and leaves that number out except for DAT blocks.
    number = int(index) + 1
    suffix = f"_{number}" if number > 1 else ""
    prefix, block_keys = {
        "stems": (f"stem{suffix}", lambda key: [key]),
        "dat": (f"Csw_block{number}", dat_keys),
        "class_cit": (f"cls_convs{suffix}.0", cit_keys),
        "box_cit": (f"reg_convs{suffix}.0", cit_keys),
    }[part]
    return [f"{prefix}.{name}" for name in block_keys(rest)]


def dat_keys(key: str) -> list[str]:
    """The released keys behind one key of a `DualAxialTransformer`."""
    if key.startswith("cab_"):
        return [f"attns.{axis}.get_v.{key.removeprefix('cab_')}" for axis in range(2)]
    return [_rename(key, _DAT_LAYERS)]


def cit_keys(key: str) -> list[str]:
    """The released key behind one key of a `CrossTaskTransformer`."""
    return [_rename(key, _CIT_LAYERS)]


def _rename(key: str, layers: dict[str, str]) -> str:
    layer, _, leaf = key.rpartition(".")
    return f"{layers[layer]}.{leaf}"
