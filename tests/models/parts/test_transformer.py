"""The transformer's forms for a GPU, run on the CPU against its plain layers."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from tests.models.detectors.test_deformable_detr import lively
from unihead_models.parts.transformer import fused, set_loss


def assert_same_with_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    weights = torch.rand_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, weights) for x in (found, expected))
    )


@pytest.mark.parametrize("part", ["encoder", "shared_decoder"])
def test_a_fused_stack_is_its_layers(part):
    model = lively("tsst_r18", num_shared=2, num_split=0).double()
    with torch.no_grad():
        memory, layout = model.encode(model.pack([torch.rand(3, 40, 48), torch.rand(3, 30, 33)]))
    layers, is_encoder = getattr(model, part)[:2], part == "encoder"
    queries = memory.shape[1] if is_encoder else 7
    x, position = torch.randn(2, 2, queries, 256, dtype=torch.float64).unbind()
    references = layout.on_each_level(torch.rand(2, queries, 2 if is_encoder else 4)).double()
    tokens = [x.requires_grad_(), position.requires_grad_()]
    shared = position, None if is_encoder else memory.requires_grad_(), layout
    found, expected = (
        run(layers[1], run(layers[0], x, references), references)
        for run in (fused.FusedStack(layers, *shared), fused.Stack(*shared))
    )
    inputs = [*tokens, *layers.parameters(), *([] if is_encoder else [memory])]
    assert_same_with_gradients(found, expected, inputs)


def test_batched_networks_are_each_network():
    model = lively("tsst_r18", num_shared=2, num_split=0).double()
    networks = torch.nn.ModuleList(x.regressor for x in model.predictors)
    inputs = [torch.randn(2, 5, 256, dtype=torch.float64, requires_grad=True) for _ in networks]
    found = fused.apply_batched([*zip(*networks, strict=True)], inputs)
    expected = torch.stack([network(x) for network, x in zip(networks, inputs, strict=True)])
    assert_same_with_gradients(found, expected, [*inputs, *networks.parameters()])


@pytest.mark.parametrize("offset", [-10, 0, 10])
@pytest.mark.parametrize("objects", [0, 1, 5, 12])
def test_shortlists_give_the_optimal_matching(objects, offset):
    for _ in range(20):
        # All objects want the same few queries, which is the hard case.
        cost = torch.rand(60) + 0.05 * torch.rand(objects, 60) + offset
        found = set_loss.assign_shortlists(set_loss.cheapest(cost, max(objects, 1)).numpy())
        np.testing.assert_array_equal(found, linear_sum_assignment(cost.numpy()))
