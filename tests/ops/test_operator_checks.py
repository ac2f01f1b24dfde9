"""Every forward operator, called directly, refuses arguments that disagree with each other."""

import pytest
import torch
from torch import Tensor, randn

from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import REGISTRY

SIZES, TOKENS = [4, 5, 2, 3], 26


def deform_conv():
    return {
        "input": randn(2, TOKENS, 8),
        "offset": randn(2, TOKENS, 36),
        "mask": randn(2, TOKENS, 18),
        "weight": randn(6, 4, 3, 3),
        "bias": randn(6),
        "sizes": SIZES,
        "stride": [1, 1],
        "padding": [1, 1],
        "dilation": [1, 1],
        "channels_first": False,
    }


def deform_attn():
    return {
        "value": randn(2, TOKENS, 3, 8),
        "locations": randn(2, 7, 3, 5, 2),
        "weights": randn(2, 7, 3, 5),
        "reference": randn(2, 7, 2, 4),
        "shapes": None,
        "starts": None,
        "sizes": SIZES,
        "points": [2, 3],
    }


def dcnv3():
    return {
        "input": randn(2, 4, 5, 8),
        "offset": randn(2, 4, 5, 36),
        "mask": randn(2, 4, 5, 18),
        "kernel_size": [3, 3],
        "stride": [1, 1],
        "padding": [1, 1],
        "dilation": [1, 1],
        "offset_scale": 1.0,
        "remove_center": False,
    }


def dual_axial_attention():
    return {
        "q": randn(2, TOKENS, 2, 3, 8),
        "k": randn(2, TOKENS, 2, 3, 8),
        "v": randn(2, TOKENS, 3, 8),
        "cab_weight": randn(2, 24, 3, 3),
        "cab_bias": randn(2, 24),
        "sizes": SIZES,
        "scale": None,
        "stripe": 1,
    }


def channel_attention():
    features = {name: randn(2, TOKENS, 3, 8) for name in "qkv"}
    return features | {"temperature": randn(3), "sizes": SIZES, "normalize": True}


def depthwise():
    return {
        "input": randn(2, TOKENS, 8),
        "weight": randn(8, 1, 3, 3),
        "bias": randn(8),
        "moments": randn(2, 2, 8),
        "scale": randn(8),
        "shift": randn(8),
        "running": randn(2, 8),
        "sizes": SIZES,
        "gelu": True,
        "momentum": 0.1,
        "eps": 1e-5,
    }


def feed_forward():
    return {
        "input": randn(64, 2, 8),
        "branch": randn(64, 2, 8),
        "expand": randn(2, 16, 8),
        "expand_bias": randn(2, 16),
        "reduce": randn(2, 8, 16),
        "reduce_bias": randn(2, 8),
        "eps": 1e-5,
        "keep": False,
    }


def attention_matrices():
    weights = {"queries": randn(2, 8, 8), "key_values": randn(4, 8, 8), "temperature": randn(2, 2)}
    output = {"project": randn(2, 8, 8), "bias": randn(2, 8)}
    return {"gram": torch.eye(16).repeat(3, 1, 1), **weights, **output, "normalize": True}


def layer_norm():
    rows = {"input": randn(64, 8), "branch": randn(64, 8)}
    return rows | {"eps": 1e-5, "centre": 0.0, "with_total": True}


def level_linear():
    return {"input": randn(2, TOKENS, 8), "matrices": randn(2, 2, 6, 8), "sizes": SIZES}


def level_outer():
    return {"left": randn(2, TOKENS, 8), "right": randn(2, TOKENS, 6), "sizes": SIZES}


def linear():
    return {"input": randn(64, 8), "weight": randn(6, 8), "bias": randn(6)}


ON_LEVELS = [
    channel_attention,
    deform_attn,
    deform_conv,
    depthwise,
    dual_axial_attention,
    level_linear,
    level_outer,
]
EXAMPLES = [*ON_LEVELS, dcnv3, attention_matrices, feed_forward, layer_norm, linear]
# The axes whose size no other argument gives.
FREE_AXES = {
    attention_matrices: {("gram", 0), ("temperature", 1)},
    dcnv3: {("input", 3)},
    deform_attn: {("value", 3)},
    depthwise: {("input", 0)},
    level_linear: {("matrices", 2)},
    level_outer: {("left", 2), ("right", 2)},
    linear: {("input", 0)},
}

every_operator = pytest.mark.parametrize("example", EXAMPLES)


def call(example, device="cpu", **changes):
    arguments = example() | changes
    if device != "cpu":
        arguments |= {name: tensor.to(device) for name, tensor in tensors(arguments).items()}
    return getattr(torch.ops.unihead_ops, example.__name__)(*arguments.values())


def tensors(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


def refused(message="expected"):
    return pytest.raises((TypeError, ValueError), match=message)


def test_every_operator_is_here():
    assert {example.__name__ for example in EXAMPLES} | {"fold_layers"} == set(REGISTRY)


@every_operator
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_examples_are_taken(example, device):
    call(example, device)


@every_operator
def test_every_axis_of_every_tensor_is_checked(example):
    for name, tensor in tensors(example()).items():
        for axis, size in enumerate(tensor.shape):
            if (name, axis) in FREE_AXES.get(example, ()):
                continue
            for wrong in (0, size - 1, size + 1):
                shape = *tensor.shape[:axis], wrong, *tensor.shape[axis + 1 :]
                with refused():
                    call(example, **{name: randn(shape)})


@every_operator
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ranks_and_types_are_checked(example, device):
    for name, tensor in tensors(example()).items():
        for wrong in (tensor[None], tensor[0], tensor.sum(), tensor.long()):
            with refused(f"{name}.* has (shape|type)"):
                call(example, device, **{name: wrong})


@every_operator
def test_devices_are_checked(example):
    for name, tensor in tensors(example()).items():
        with refused("is on (meta|cpu); expected"):
            call(example, **{name: tensor.to("meta")})


@every_operator
def test_a_tensor_of_another_precision_is_converted_or_refused(example):
    arguments = example()
    expected = call(example, **arguments)
    for name, tensor in tensors(arguments).items():
        try:
            actual = call(example, **arguments | {name: tensor.double()})
        except TypeError:
            continue
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("example", ON_LEVELS)
@pytest.mark.parametrize(
    "sizes",
    [[], [4, 5, 2], [4, 5, 3, 3], [4, 5, -2, -3], [6, 5, -2, 2], [1, 1] * TOKENS],
    ids=["none", "odd", "too many tokens", "negative sides", "negative level", "too many levels"],
)
def test_sizes_must_describe_the_tokens(example, sizes):
    with refused("expected|at most 16"):
        call(example, sizes=sizes)


@pytest.mark.parametrize(
    ("example", "changes", "message"),
    [
        (deform_conv, {"stride": [0, 1]}, "stride is"),
        (deform_conv, {"dilation": [1]}, "dilation is"),
        (deform_conv, {"padding": [2, 2]}, "offset has shape"),
        (deform_attn, {"points": [5]}, "points is"),
        (deform_attn, {"points": [6, -1]}, "points is"),
        (deform_attn, {"shapes": torch.tensor([[4, 5], [2, 3]])}, "nothing if shapes is given"),
        (deform_attn, {"shapes": torch.tensor(SIZES), "sizes": []}, "spatial_shapes has shape"),
        (deform_attn, {"starts": torch.tensor([0])}, "level_start_index has shape"),
        (dcnv3, {"stride": [0, 1]}, "stride is"),
        (dcnv3, {"padding": [0, 1]}, "mask has shape"),
        (dcnv3, {"padding": [2**31, 1], "stride": [2**31, 1]}, "at most 16,777,216 pixels"),
        (dcnv3, {"input": randn(2, 4, 5, 9)}, "divides the input's 9 channels"),
        (dcnv3, {"kernel_size": [3, 5], "remove_center": True}, "an odd square"),
        (dcnv3, {"kernel_size": [1, 1], "remove_center": True}, "an odd square"),
        (dual_axial_attention, {"v": None}, "v is a NoneType"),
        (dual_axial_attention, {"k": None, "v": None}, r"qkv has shape .* 5, heads"),
        (dual_axial_attention, {"stripe": 0}, "stripe is 0"),
        (depthwise, {"shift": None}, "both or neither"),
        (depthwise, {"gelu": False}, "needs gelu=True"),
        (depthwise, {"sizes": [2, 13, 0, 3]}, "no empty level"),
        (layer_norm, {"input": randn(64, 0), "branch": None}, "no empty axis"),
    ],
)
def test_options_are_checked(example, changes, message):
    with refused(message):
        call(example, **changes)


def test_each_tensor_of_a_folded_layer_is_checked():
    operator = REGISTRY["fold_layers"]
    example = operator.examples[0](Draw(SIZES, channels=8))
    for index, tensor in enumerate(example.tensors):
        for wrong in ([tensor[1:]], [tensor.long()], [tensor.to("meta")], []):
            changed = [*example.tensors[:index], *wrong, *example.tensors[index + 1 :]]
            if wrong and wrong[0].shape == (7, 8):  # No other tensor gives this one's rows.
                continue
            with refused():
                torch.ops.unihead_ops.fold_layers(*example._replace(tensors=changed))
