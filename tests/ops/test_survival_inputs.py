"""Types, layouts and values that every operator must survive."""

import pytest
import torch

from tests.ops.cases import CASES, dcnv3, deform_attn, deform_conv
from tests.ops.compare import (
    FEATURE_TYPES,
    assert_accurate,
    assert_same,
    convert,
    incoming_gradient,
    is_float,
    run,
)
from unihead_ops import use_backend

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def floats(arguments):
    return [name for name, value in arguments.items() if is_float(value)]


@every_case
@pytest.mark.parametrize("dtype", FEATURE_TYPES, ids=str)
def test_each_type_is_as_accurate_as_eager(backend, case, dtype):
    assert_accurate(case.function, case.reference, case.arguments(backend.device, dtype))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_argument_may_be_half_precision(device_backend, case, dtype):
    arguments = convert(case.make(2, 5, 7), device_backend.device, dtype)
    assert_accurate(case.function, case.reference, arguments)


@every_case
def test_gradcheck(backend, case):
    if backend.name == "emulated":
        pytest.skip("a GPU takes float64 to the eager form")
    arguments = case.arguments(backend.device, torch.float64, batch=1, height=3, width=4)
    names = floats(arguments)

    def function(*tensors):
        return case.function(**{**arguments, **dict(zip(names, tensors, strict=True))})

    inputs = [arguments[name] for name in names]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-9)


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_narrows_features_only(device_backend, case, dtype):
    arguments = case.arguments(device_backend.device)
    narrowed = convert(arguments, device_backend.device, dtype, case.precise)
    with torch.autocast(device_backend.device.type, dtype):
        actual = run(case.function, arguments)
    assert actual["output"].dtype == dtype
    assert all(actual[name].dtype == torch.float32 for name in floats(arguments))
    assert_same(actual, run(case.function, narrowed), 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("form", ["fused", "eager"])
def test_positions_stay_precise_beside_bfloat16(device_backend, form):
    """Past 256, bfloat16 cannot tell one pixel from the next."""
    convolution = deform_conv.make(1, 1, 600, channels=8, out_channels=8)
    attention = deform_attn.make(1, 1, 600, heads=1, head_size=8, queries=50)
    examples = [(deform_conv.CASE, convolution), (deform_attn.CASE, attention)]
    for case, made in [*examples, (dcnv3.CASE, dcnv3.make(1, 1, 600))]:
        with use_backend(form), torch.autocast(device_backend.device.type, torch.bfloat16):
            output = case.function(**convert(made, device_backend.device))
        assert_same({"output": output}, {"output": case.reference(**made)}, 0.02)


def reversed_axes(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def second_axis_last(tensor):
    axis = min(1, tensor.ndim - 1)
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis)


def every_other_element(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=-1)[..., 0]


def cut_from_wider_rows(tensor):
    return torch.nn.functional.pad(tensor, (2, 1), value=torch.nan)[..., 2:-1]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def misaligned_channels_last(tensor):
    axis = min(1, tensor.ndim - 1)
    return misaligned(tensor.movedim(axis, -1)).movedim(-1, axis)


def expanded_batch(tensor):
    return tensor[:1].expand(tensor.shape)


def expanded_rows(tensor):
    return tensor[..., :1].expand(tensor.shape)


LAYOUTS = [
    reversed_axes,
    second_axis_last,
    every_other_element,
    cut_from_wider_rows,
    misaligned,
    misaligned_channels_last,
    expanded_batch,
    expanded_rows,
]


@every_case
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_layouts_give_the_same_values(device_backend, case, layout, dtype):
    arguments = case.arguments(device_backend.device, dtype, height=3, width=4)
    strided = {n: layout(arguments[n].detach()).requires_grad_() for n in floats(arguments)}
    dense = {n: tensor.detach().contiguous().requires_grad_() for n, tensor in strided.items()}
    grad_output = layout(incoming_gradient(case.reference(**arguments)))
    actual = run(case.function, {**arguments, **strided}, grad_output)
    expected = run(case.function, {**arguments, **dense}, grad_output.contiguous())
    assert_same(actual, expected, max(1e-5, 2 * torch.finfo(dtype).eps))


@every_case
def test_one_pixel(backend, case):
    arguments = case.arguments(backend.device, batch=3, height=1, width=1)
    expected = run(case.reference, arguments)
    if case.name == "channel_attention":  # One token normalises to ±1. Eager leaves rounding noise.
        expected["q"] = expected["k"] = torch.zeros_like(expected["q"])
    assert_same(run(case.function, arguments), expected, 1e-4)


def assert_empty_with_zero_gradients(case, arguments):
    results = run(case.function, arguments)
    output = results.pop("output")
    assert output.numel() == 0
    assert output.shape == case.reference(**arguments).shape
    for name, gradient in results.items():
        torch.testing.assert_close(gradient, torch.zeros_like(arguments[name]), rtol=0, atol=0)


@every_case
def test_empty_batch(device_backend, case):
    assert_empty_with_zero_gradients(case, case.arguments(device_backend.device, batch=0))


def test_no_queries(device_backend):
    arguments = convert(deform_attn.make(2, 5, 7, queries=0), device_backend.device)
    assert_empty_with_zero_gradients(deform_attn.CASE, arguments)


@pytest.mark.parametrize(
    ("case", "name", "coordinate", "outputs", "its_weight"),
    [
        (deform_conv.CASE, "offset", (1, 8, 2, 3), (1, ..., 2, 3), ("mask", (1, 4, 2, 3))),
        (deform_conv.CASE, "offset", (1, 9, 2, 3), (1, ..., 2, 3), ("mask", (1, 4, 2, 3))),
        *(
            (
                deform_attn.CASE,
                "sampling_locations",
                (1, 6, 0, 1, 2, axis),
                (1, 6, slice(32)),
                ("attention_weights", (1, 6, 0, 1, 2)),
            )
            for axis in (0, 1)
        ),
        (dcnv3.CASE, "offset", (1, 2, 3, 8), (1, 2, 3, slice(16)), ("mask", (1, 2, 3, 4))),
        (dcnv3.CASE, "offset", (1, 2, 3, 9), (1, 2, 3, slice(16)), ("mask", (1, 2, 3, 4))),
    ],
    ids=["conv-y", "conv-x", "attn-x", "attn-y", "dcnv3-x", "dcnv3-y"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_wild_coordinates(backend, case, name, coordinate, outputs, its_weight, dtype):
    """NaN shows in its own outputs, anything far away samples zero, and the rest are untouched."""
    made = case.make(2, 3, 4)

    def results(function, changed, index, number):
        tensor = made[changed].clone()
        tensor[index] = number
        return run(
            function, convert({**made, changed: tensor}, backend.device, dtype, case.precise)
        )

    for function in (case.function, case.reference):
        without = results(function, *its_weight, 0.0)["output"]
        for number in (torch.inf, -torch.inf, 3e38, -(2.0**31), 2.0**32):
            far = results(function, name, coordinate, number)
            torch.testing.assert_close(far["output"], without)
            assert all(result.isfinite().all() for result in far.values())
        without[outputs] = torch.nan
        output = results(function, name, coordinate, torch.nan)["output"]
        torch.testing.assert_close(output, without, equal_nan=True)


@every_case
def test_arguments_that_do_not_fit_are_named(case):
    arguments = case.arguments()
    leader, *others = floats(arguments)
    with pytest.raises(TypeError, match=f"{leader} has type torch.int64; expected"):
        case.function(**{**arguments, leader: arguments[leader].long()})
    with pytest.raises(TypeError, match=f"{leader} is a list; expected a tensor"):
        case.function(**{**arguments, leader: [1.0]})
    for name in others:
        with pytest.raises(ValueError, match=f"{name} is on meta; expected cpu"):
            case.function(**{**arguments, name: arguments[name].to("meta")})
        with pytest.raises(ValueError, match=rf"{name} has shape \(1, .*; expected"):
            case.function(**{**arguments, name: arguments[name][None]})
