"""The blocks against values from the authors' released code."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.conformance import seeded
from unihead_ops.nn import CrossTaskTransformer, DualAxialTransformer, UniHead, released

FOLDER = Path(seeded.__file__).parent
SHAPE = (2, 256, 5, 7)


def released_state(name):
    return seeded.state_dict(FOLDER / f"{name}.keys.txt")


def assert_matches(block, name, mode, input_count):
    inputs = [seeded.normal(f"input{i}", SHAPE).requires_grad_() for i in range(input_count)]
    output = block.train(mode == "train")(*inputs)
    output.backward(seeded.normal("grad_output", SHAPE))
    results = {"output": output} | {f"grad_input{i}": x.grad for i, x in enumerate(inputs)}
    stored = np.load(FOLDER / f"{name}.npz")
    for key, result in results.items():
        expected = torch.from_numpy(stored[f"{mode}.{key}"])
        assert (result.flatten()[::5] - expected).norm() < 1e-5 * expected.norm(), key


@pytest.mark.parametrize(("name", "stripe"), [("dat", 1), ("dat_stripe3", 3)])
def test_dat(name, stripe):
    block = DualAxialTransformer(stripe=stripe)
    block.load_state_dict(released.dat_state(released_state("dat")))
    assert_matches(block, name, "eval", input_count=1)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_cit(mode):
    block = CrossTaskTransformer()
    block.load_state_dict(released.cit_state(released_state("cit")))
    assert_matches(block, "cit", mode, input_count=2)
    if mode == "train":
        expected = np.load(FOLDER / "cit.npz")["train.local_mp.bn3.running_var"]
        np.testing.assert_allclose(block.locality.batch_norms[2].running_var, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("atss_unihead_r50", {}),
        ("gflv2_unihead_r50", {"num_dat": 3, "num_cit": 3}),
        ("reppoints_unihead_r50", {"final_norm": True}),
    ],
)
def test_released_tower_keys_all_translate(name, options):
    entries = (line.split() for line in (FOLDER / f"{name}.keys.txt").read_text().splitlines())
    head = {
        key.removeprefix("bbox_head."): torch.empty([int(n) for n in shape], device="meta")
        for key, *shape in entries
        if key.startswith("bbox_head.")
    }
    state, others = released.split_tower(head)
    with torch.device("meta"):
        expected = UniHead(**options).state_dict()
    assert {k: v.shape for k, v in state.items()} == {k: v.shape for k, v in expected.items()}
    assert others.keys() < head.keys()
    assert any("cls" in key for key in others)
