"""What earlier releases stored still opens, and gives the results that it gave then.

Each folder here is named after the commit whose code wrote it, through make.py. Exported programs
hold the operators' schemas, and pickles hold the paths and attributes of classes.
"""

import io
import lzma
from pathlib import Path

import pytest
import torch

import unihead_ops
from tests.ops.recorder import record_operators
from tests.stored.make import results, schemas

HERE = Path(__file__).parent


def each(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=[str(p.relative_to(HERE)) for p in paths])


def opened(path):
    return io.BytesIO(lzma.decompress(path.read_bytes()))


def operators_behind_the_same_results(model, path):
    args, kwargs, expected = torch.load(opened(path.parent / "calls.xz"))[path.name.split(".")[0]]
    with record_operators() as calls:
        actual = results(model, args, kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    return {call.operator.name() for call in calls}


@each("schemas.txt")
def test_no_schema_has_changed(path):
    assert set(path.read_text().splitlines()) <= set(schemas())


@each("schemas.txt")
def test_exported_programs_run_every_operator(path):
    ran = set()
    for file in path.parent.glob("*.pt2.xz"):
        ran |= operators_behind_the_same_results(torch.export.load(opened(file)).module(), file)
    names = [schema.partition("(")[0] for schema in path.read_text().splitlines()]
    assert ran >= {name for name in names if not name.endswith("_backward")}


@each("*.pt.xz")
def test_pickled_models_still_reach_the_kernels(path):
    if path.name.startswith("mmcv"):
        unihead_ops.compat.mmcv.install()
    model = torch.load(opened(path), weights_only=False)
    ran = operators_behind_the_same_results(model, path)
    assert ran
    if isinstance(model, unihead_ops.nn.UniHead):
        assert "unihead_ops::feed_forward" in ran, "the tower did not fuse"
