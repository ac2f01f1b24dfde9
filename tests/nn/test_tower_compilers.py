"""The fused tower under PyTorch's compilers, on meta tensors, in DDP and in a CUDA graph."""

import copy
import functools

import pytest
import torch
import torch._dynamo
import torch.distributed as dist

from tests.nn.towers import CHANNELS, FOLDING, SMALL, assert_close, pyramid, step, tower
from unihead_ops.nn import UniHead

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def both_ways(model, levels):
    levels = [level.detach().requires_grad_() for level in levels]
    classes, boxes = model(levels)
    loss = sum(level.square().mean() for level in classes + boxes)
    return classes, boxes, torch.autograd.grad(loss, levels)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_size():
    model = tower()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True, dynamic=True)

    # Equal sizes in the first call would be given one symbol.
    for shapes in ([(9, 11), (5, 6)], [(20, 17), (4, 4)]):
        levels = pyramid(shapes)
        torch.testing.assert_close(both_ways(compiled, levels), both_ways(model, levels), **CLOSE)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), **CLOSE)


def test_compiled_float16_gradients_survive_a_large_gram_matrix():
    model = tower(num_stems=0, num_dat=0, locality=None)
    arguments = model, [torch.randn(1, CHANNELS, 1, 1) + pyramid([(100, 168)], batch=1)[0] / 2]
    compile = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    compiled = step(*arguments, autocast=torch.float16, wrap=compile)
    assert_close(compiled, step(*arguments, autocast=torch.float16), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [SMALL, FOLDING], ids=["small", "folding"])
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_inductor(backend, shapes):
    arguments = tower(), pyramid(shapes), backend.device
    compiled = step(*arguments, wrap=lambda model: torch.compile(model, fullgraph=True))
    assert_close(compiled, step(*arguments), 1e-3)


def test_export_keeps_the_operators_and_free_sizes():
    model = tower().eval()
    free = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(
            model, (pyramid([(9, 11), (5, 6)]),), dynamic_shapes=([free, free],)
        )
    assert "unihead_ops.feed_forward" in program.graph_module.code

    # It was exported without gradients, and still gives them.
    levels = pyramid([(20, 17), (4, 4)])
    actual = both_ways(program.module(), levels)
    torch.testing.assert_close(actual, both_ways(model, levels), **CLOSE)


@pytest.mark.parametrize("shapes", [SMALL, FOLDING], ids=["small", "folding"])
def test_meta_tensors(shapes):
    """A read of a value would fail here, so this also shows that nothing waits for the device."""
    with torch.device("meta"):
        model, levels = UniHead(CHANNELS), pyramid(shapes)
    classes, boxes = model(levels)
    assert [x.shape for x in classes] == [x.shape for x in boxes] == [x.shape for x in levels]
    sum(x.sum() for x in classes + boxes).backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


@pytest.mark.filterwarnings("error:Grad strides")
def test_distributed_data_parallel():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        plain = tower()
        wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
        # DDP's second step fails if the first left a parameter without a gradient.
        for levels in (pyramid(SMALL), pyramid(FOLDING)):
            for model in (plain, wrapped):
                classes, boxes = model(levels)
                sum(x.square().mean() for x in classes + boxes).backward()
    finally:
        dist.destroy_process_group()
    for ours, theirs in zip(plain.parameters(), wrapped.parameters(), strict=True):
        torch.testing.assert_close(theirs.grad, ours.grad)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("shapes", [SMALL, FOLDING], ids=["small", "folding"])
def test_cuda_graph(backend, shapes):
    def captured(model):
        samples = [level.cuda().requires_grad_() for level in pyramid(shapes)]
        state = copy.deepcopy(model.state_dict())
        graphed = torch.cuda.make_graphed_callables(model, (samples,))
        model.load_state_dict(state)  # Warming up has moved the running values.
        return graphed

    arguments = tower(), pyramid(shapes), backend.device
    assert_close(step(*arguments, wrap=captured), step(*arguments), 1e-4)
