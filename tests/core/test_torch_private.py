"""Pins what each of PyTorch's private APIs must do, so that a release that changes one shows."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import unihead_ops
from tests.ops.test_survival_autograd import deterministic
from unihead_ops._core import torch_private
from unihead_ops._core.signatures import signature


def test_no_other_file_uses_a_private_api():
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _|\._(modules|buffers)[.\[\n]"
    )
    sources = Path(unihead_ops.__file__).parent.rglob("*.py")
    assert [x.name for x in sources if private.search(x.read_text("utf-8"))] == ["torch_private.py"]


def test_importing_needs_none_of_them():
    code = """
import sys, torch
sys.modules["torch._subclasses.functional_tensor"] = None
del torch._C._is_tracing, torch._C._len_torch_dispatch_stack, torch._foreach_copy_
import unihead_ops
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "watcher",
    [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu"), torch.profiler.profile],
)
def test_a_watcher_is_noticed(watcher):
    assert not torch_private.is_intercepted()
    with watcher():
        assert torch_private.is_intercepted()


def test_a_transform_is_noticed():
    seen = [torch_private.is_transforming()]
    with forward_ad.dual_level():
        seen.append(torch_private.is_transforming())
    torch.vmap(lambda x: seen.append(torch_private.is_transforming()) or x)(torch.ones(2))
    assert seen == [False, True, True]


def test_only_a_plain_tensor_has_a_signature():
    plain = torch.ones(2, 2)
    with torch.inference_mode():
        assert signature([plain, torch.ones(2), torch.nn.Parameter(plain), [1, 2], None], [])
    others = (
        plain.to("meta"),
        plain.to_sparse(),
        plain._neg_view(),
        FakeTensorMode().from_tensor(plain),
    )
    assert [signature([plain, other], []) for other in others] == [None] * 4


@contextmanager
def with_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "setting",
    [lambda: deterministic(True), lambda: torch.autocast("cpu"), with_tf32],
)
def test_a_setting_that_changes_the_kernels_is_noticed(setting):
    before = torch_private.kernel_settings()
    with setting():
        assert torch_private.kernel_settings() != before


def test_the_bare_allocator_takes_strides_and_a_type():
    tensor = torch_private.bare_allocator(torch.device("cpu"))((2, 3), (1, 2), torch.int16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.int16)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="used only on x86"
)
def test_onednn_adds_in_place_and_then_applies_relu():
    input, total = (
        torch.randn(1, 4, *size).to(memory_format=torch.channels_last) for size in ((9, 6), (5, 4))
    )
    operands = input, torch.randn(4, 2, 3, 3), torch.randn(4), (2, 1), (1, 1), (1, 2), 2
    expected = (torch.conv2d(*operands) + total).relu()
    torch_private.onednn_convolution(*operands, relu=True, add_to=total)
    torch.testing.assert_close(total, expected)
    torch_private.onednn_convolution(*operands, relu=False, add_to=total)
    torch.testing.assert_close(total, expected + torch.conv2d(*operands))
