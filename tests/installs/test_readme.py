"""Follows the README's first commands and its example, as they are written."""

import re
import shlex

import pytest

from tests.installs.newcomer import ROOT, Newcomer

pytestmark = pytest.mark.slow

# Fails unless the program in its argument calls compiled kernels, forward and backward.
WATCH_KERNELS = """
import sys
called = set()
def watch(frame, event, function):
    if event == "c_call" and str(function.__module__).startswith("unihead_ops._kernels"):
        called.add(function.__name__)
import unihead_ops
sys.setprofile(watch)
exec(sys.argv[1], {})
sys.setprofile(None)
assert {"deform_conv_forward", "deform_conv_backward"} <= called, called
"""


def first_block(language):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", readme, re.DOTALL)[1]


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    newcomer = Newcomer(tmp_path_factory.mktemp("readme"), borrowed=["torch"])
    newcomer.variables |= {"UNIHEAD_CUDA": "0", "CUDA_VISIBLE_DEVICES": ""}
    newcomer.type(first_block("sh").splitlines()[0], newcomer.clone)
    return newcomer


@pytest.fixture(params=["clone", "elsewhere"])
def folder(newcomer, request):
    return getattr(newcomer, request.param)


def test_the_commands_run_on_the_kernels(newcomer, folder):
    commands = first_block("sh").splitlines()[1:]
    output = "".join(newcomer.type(command, folder) for command in commands)
    backends = dict(re.findall(r"^(\w+) +(\w+) .* ok$", output, re.MULTILINE))
    assert backends.keys() >= {"deform_conv2d", "ms_deform_attn", "channel_attention"}, output
    assert set(backends.values()) <= {"avx512", "avx2", "baseline"}, output


def test_the_example_runs_on_the_kernels(newcomer, folder):
    newcomer.type(shlex.join(["python", "-c", WATCH_KERNELS, first_block("python")]), folder)
