"""The blocks against values from the authors' released code."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.conformance import seeded
from unihead_ops import use_backend
from unihead_ops.nn import CrossTaskTransformer, DualAxialTransformer, UniHead, released

FOLDER = Path(seeded.__file__).parent
SHAPE = (2, 256, 5, 7)


@pytest.fixture(params=["eager", "fused"])
def form(request):
    with use_backend(request.param):
        yield


def load_released(block, name, keys_of):
    theirs = seeded.state_dict(FOLDER / f"{name}.keys.txt")
    for key, tensor in block.state_dict().items():
        parts = [theirs.pop(source) for source in keys_of(key)]
        tensor.copy_(torch.stack(parts).view(tensor.shape))
    assert not theirs
    return block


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
def test_dat(form, name, stripe):
    block = load_released(DualAxialTransformer(stripe=stripe), "dat", released.dat_keys)
    assert_matches(block, name, "eval", input_count=1)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_cit(form, mode):
    block = load_released(CrossTaskTransformer(), "cit", released.cit_keys)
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
    tower_parts = ("stem", "Csw_block", "pos_ca", "cls_convs", "reg_convs")
    theirs = {
        key.removeprefix("bbox_head."): math.prod(map(int, shape))
        for key, *shape in entries
        if key.startswith(tuple(f"bbox_head.{part}" for part in tower_parts))
    }
    with torch.device("meta"):
        ours = UniHead(**options).state_dict()
    for key, tensor in ours.items():
        assert sum(theirs.pop(source) for source in released.released_keys(key)) == tensor.numel()
    assert not theirs
