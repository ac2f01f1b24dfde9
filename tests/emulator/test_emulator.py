"""The emulator catches each kind of fault that it is trusted to catch."""

import pytest
import torch

from tests.emulator import EmulatedBackend, run_sanitized

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the kernels itself")

# As in planted.cu.
FAULTS = [
    "none",
    "missing barrier",
    "missing wait",
    "early reuse",
    "skipped barrier",
    "misaligned",
    "shared overrun",
    "global overrun",
]


def copies_correctly(fault, **device):
    source, target = torch.rand(64, 4), torch.zeros(64, 4)
    backend = EmulatedBackend(**device)
    backend.launch("planted_fault", source=source, target=target, fault=FAULTS.index(fault))
    return torch.equal(target, source.flip(0))


@pytest.mark.parametrize(
    ("fault", "forwards", "reverse"),
    [
        ("none", True, True),
        ("missing barrier", False, False),
        ("missing wait", False, False),
        ("early reuse", True, False),
    ],
)
def test_a_race_changes_the_result(fault, forwards, reverse):
    assert copies_correctly(fault) == forwards
    assert copies_correctly(fault, reverse=True) == reverse


@pytest.mark.parametrize(
    ("fault", "capability", "message"),
    [
        ("skipped barrier", 90, "only some warps reach __syncthreads"),
        ("misaligned", 90, "misaligned address"),
        ("none", 75, "needs sm_80"),
    ],
)
def test_a_fault_raises_and_the_next_launch_works(fault, capability, message):
    with pytest.raises(RuntimeError, match=f"CUDA error: .*{message}"):
        copies_correctly(fault, capability=capability)
    assert copies_correctly("none")


@pytest.mark.parametrize("fault", ["shared overrun", "global overrun"])
def test_the_sanitizer_sees_an_overrun(fault):
    result = run_sanitized("-c", f"import {__name__} as t; t.copies_correctly({fault!r})")
    assert result.returncode != 0
    assert "planted_kernel" in result.stderr
    assert any(kind in result.stderr for kind in ("heap-buffer-overflow", "insufficient space"))


def test_the_kernels_pass_under_the_sanitizer():
    files = [
        *(f"tests/emulator/test_{name}_kernels.py" for name in ("conv", "attn")),
        *(
            f"tests/ops/test_{name}.py"
            for name in ("deform_conv", "deform_attn", "survival_inputs")
        ),
    ]
    chosen = "forwards or (emulated and not dual_axial and not channel_attention)"
    result = run_sanitized("-m", "pytest", "-qxs", "-p", "no:cacheprovider", "-k", chosen, *files)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:5000]
    assert " passed" in result.stdout
