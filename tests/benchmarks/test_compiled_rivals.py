"""A compiled rival that ran partly eager would flatter us."""

from functools import partial

import pytest
import torch

from benchmarks.harness import Settings, peers
from benchmarks.harness.measurement import warm_up
from benchmarks.suites import Selection

SETTINGS = Settings(torch.device("cpu"), torch.float32, image_size=(32, 48), compiled=True)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Dynamo captures. They run as they are, since Inductor would take minutes."""
    captured = []

    def backend(graph, _):
        captured.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    yield captured
    torch.compiler.reset()


def test_the_recompile_limit_raises(graphs):
    double = peers.compiled(lambda x: 2 * x)
    for size in range(torch._dynamo.config.recompile_limit):
        double(torch.ones(size))
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        double(torch.ones(100))


@pytest.mark.parametrize(
    ("suites", "rivals"),
    [
        (["dual_axial_attention", "channel_attention"], 3),
        pytest.param(["tower"], 1, marks=pytest.mark.slow),
    ],
    ids=["attentions", "tower"],
)
def test_each_rival_is_one_graph_for_each_pass(graphs, suites, rivals):
    for benchmark in Selection(suites, SETTINGS):
        for name, build in benchmark.contenders.items():
            if name.startswith("compiled"):
                contender = build()
                for pass_name in benchmark.passes:
                    _, step = warm_up(contender, pass_name)
                    step()
    assert len(graphs) == 2 * rivals
