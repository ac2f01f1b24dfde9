"""The CPU kernels and the host-run CUDA kernels, under AddressSanitizer and UBSan."""

import subprocess
import sys

import pytest

from tests import emulator
from unihead_ops._backends.libraries import cpu_backends

BUILD = emulator.ROOT / "build" / "sanitized" / sys.implementation.cache_tag
FLAGS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def sweep(instruction_sets, first, count):
    settings = {"CMAKE_CXX_FLAGS": FLAGS, "UNIHEAD_CUDA": "OFF", "UNIHEAD_OUTPUT": BUILD}
    modules = [emulator.build(name, emulator.ROOT, BUILD, settings) for name in instruction_sets]
    for module in modules:  # Or a library would get the vector width of one loaded before it.
        exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", module], text=True)
        assert exported.split() == ["PyInit_kernels"]
    result = emulator.run_sanitized("-m", "tests.hardening.sweep", str(first), str(count), *modules)
    assert result.stdout.endswith(f"{count} cases passed\n"), (
        result.stdout[-20:] + result.stderr[:6000]
    )


def test_a_quick_share():
    """On the portable kernels, since the sanitizer does not see masked vector instructions."""
    sweep(["baseline"], first=0, count=200)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 10_000, 1000))
def test_ten_thousand_cases(first):
    sweep([backend.name for backend in cpu_backends()], first, count=1000)
