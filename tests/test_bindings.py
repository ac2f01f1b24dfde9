"""Every compiled kernel takes exactly the keywords that its parameter struct declares.

Each call to a kernel with made-up arguments has a mistake in it, so the kernel itself never runs.
"""

import re

import pytest
import torch

from tests.backends import activate
from tests.emulator import EmulatedBackend
from unihead_ops._backends.libraries import INSTRUCTION_SETS, Backend, cpu_backends


@pytest.fixture(params=[*INSTRUCTION_SETS, "emulated"])
def library(request):
    if request.param == "emulated":
        return EmulatedBackend().library
    with activate(request.param):
        return Backend(request.param, is_gpu=False).library


@pytest.fixture
def cpu():
    return cpu_backends()[0].library


def example(annotation):
    if tensor := re.match(r"Tensor\[(\d)\]", annotation):
        return torch.zeros([1] * int(tensor[1]))
    return {"bool": False, "int": 1, "float": 1.0, "list[int]": [1, 1]}[annotation]


def kernels(library):
    """Each kernel's name, and a value of the right type for each of its keywords."""
    for kernel, signature in library.signatures.items():
        yield kernel, {keyword: example(annotation) for keyword, annotation in signature.items()}


def keywords(library, annotated=".*"):
    for kernel, fields in kernels(library):
        for keyword, annotation in library.signatures[kernel].items():
            if re.fullmatch(annotated, annotation):
                yield kernel, keyword, fields


def refusal(library, kernel, fields, error=TypeError):
    with pytest.raises(error) as caught:
        getattr(library, kernel)(1, 0, 0, fields)
    return str(caught.value)


def without(fields, keyword):
    return {name: value for name, value in fields.items() if name != keyword}


def test_every_kernel_has_a_signature(library):
    functions = {name for name, value in vars(library).items() if callable(value)} - {"time_tasks"}
    assert library.signatures.keys() == functions
    assert {"deform_conv_forward", "deform_attn_backward"} <= functions


def test_a_signature_follows_the_declarations(cpu):
    assert list(cpu.signatures["deform_attn_forward"].items()) == [
        ("value", "Tensor[4]"),
        ("locations", "Tensor[5]"),
        ("weights", "Tensor[4]"),
        ("reference", "Tensor[4] | None"),
        ("levels", "list[int]"),
        ("shapes", "Tensor[2] | None"),
        ("starts", "Tensor[1] | None"),
        ("points", "list[int]"),
        ("output", "Tensor[4]"),
        ("head_parts", "int"),
        ("query_parts", "int"),
    ]


def test_no_forward_kernel_takes_a_gradient(library):
    for kernel, keyword, _ in keywords(library):
        assert kernel.endswith("backward") or not keyword.startswith("grad_")


def test_an_unknown_keyword_is_refused(library):
    for kernel, fields in kernels(library):
        message = refusal(library, kernel, fields | {"stray": None})
        assert message == f"{kernel}: unknown keyword 'stray'"


def test_a_missing_keyword_is_refused(library):
    for kernel, keyword, fields in keywords(library):
        message = refusal(library, kernel, without(fields, keyword))
        assert message == f"{kernel}: missing keyword '{keyword}'"


def test_a_misspelt_keyword_is_refused(library):
    for kernel, keyword, fields in keywords(library):
        message = refusal(library, kernel, without(fields, keyword) | {"typo": fields[keyword]})
        assert message == f"{kernel}: unknown keyword 'typo', missing keyword '{keyword}'"


def test_none_is_refused_unless_it_is_declared(library):
    for kernel, keyword, fields in keywords(library, annotated=r"[^|]+"):
        message = refusal(library, kernel, fields | {keyword: None})
        assert re.match(f"{kernel}: {keyword} (is|has) None", message)


@pytest.mark.parametrize(
    ("annotated", "spoil", "error", "problem"),
    [
        ("Tensor.*", lambda x: x[None], ValueError, r"has \d axes; expected \d"),
        ("Tensor.*", lambda x: x.bool(), TypeError, "is a tensor of torch.bool"),
        ("Tensor.*", lambda x: x.numpy(), TypeError, "is array.*expected a tensor"),
        ("int", lambda _: 2**63, TypeError, "has 9223372036854775808, which is not a number"),
        ("int", lambda _: 1.5, TypeError, "has 1.5, which is not a number"),
        ("list.*", lambda x: x * 17, ValueError, "is too long"),
        ("list.*", lambda _: [1, 2**31], TypeError, "has 2147483648, which is not a number"),
    ],
    ids=["rank", "dtype", "array", "huge", "fraction", "levels", "entry"],
)
def test_a_wrong_value_is_refused(library, annotated, spoil, error, problem):
    for kernel, keyword, fields in keywords(library, annotated):
        message = refusal(library, kernel, fields | {keyword: spoil(fields[keyword])}, error)
        assert re.match(f"{kernel}: {keyword} {problem}", message)


def test_a_level_needs_a_height_and_a_width(cpu):
    fields = dict(kernels(cpu))["level_grams"] | {"sizes": [1, 1, 1]}
    message = refusal(cpu, "level_grams", fields, ValueError)
    assert message == "level_grams: sizes has 3 numbers; expected 2 for each level"


def copy(cpu, source, spell=str):
    """Has a kernel multiply the identity by `source`, which may have any strides."""
    output = torch.zeros(source.shape[::-1])
    fields = {"output": output, "bias": None, "weight": source, "rows": torch.eye(len(output))}
    cpu.linear_project(1, 0, 0, {spell(name): value for name, value in fields.items()})
    return output.T


def test_keywords_may_be_built_at_run_time_and_come_in_any_order(cpu):
    source = torch.randn(3, 4)
    assert torch.equal(copy(cpu, source, lambda name: name.upper().lower()), source)


@pytest.mark.parametrize(
    "view",
    [torch.nn.Parameter, lambda x: x[2:, ::2].mT, lambda x: x[:1].expand(4, -1)],
    ids=["parameter", "strided", "expanded"],
)
def test_a_tensor_is_read_in_place(cpu, view):
    source = view(torch.randn(5, 7))
    assert torch.equal(copy(cpu, source), source)


def test_a_tensor_without_strided_memory_raises(cpu):
    fields = dict.fromkeys(("rows", "weight", "output"), torch.ones(1, 1).to_sparse())
    refusal(cpu, "linear_project", fields | {"bias": None}, RuntimeError)
