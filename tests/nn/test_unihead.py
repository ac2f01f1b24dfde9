"""The tower's options, initial values and checks, against plain formulas."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.towers import CHANNELS, lively, pyramid, tower
from unihead_ops.nn import CrossTaskTransformer, DualAxialTransformer, UniHead


def parameter_count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts():
    with torch.device("meta"):
        assert parameter_count(DualAxialTransformer()) == 758_784
        assert parameter_count(DualAxialTransformer(cab=False)) == 758_784 - 2560
        assert parameter_count(CrossTaskTransformer()) == 535_042
        assert parameter_count(CrossTaskTransformer(cross_task=False)) == 535_042
        stem, positions = (256 + 27) * 9 * 256 + 27, 2 * 2560
        assert parameter_count(UniHead()) == stem + 2 * 758_784 + positions + 4 * 535_042


def test_initial_values():
    model = UniHead(num_dat=1, num_cit=1)
    stem, dat, cit = model.stems[0], model.dat[0], model.box_cit[0]
    assert stem.weight.abs().max().item() == pytest.approx(1 / 48, rel=1e-3)
    assert torch.equal(cit.attention.temperature, torch.ones(2))
    assert dat.cab_weight.std().item() == pytest.approx(0.01, rel=0.1)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            deviation = 0.02 if isinstance(layer, nn.Linear) else 0.01
            assert layer.weight.std().item() == pytest.approx(deviation, rel=0.2)
    assert not any(p.any() for name, p in model.named_parameters() if name.endswith("bias"))


def test_the_papers_equations():
    block = lively(CrossTaskTransformer(CHANNELS, normalize=False, locality="paper"))
    attention = block.attention
    attention.temperature.copy_(
        CrossTaskTransformer(CHANNELS, normalize=False).attention.temperature
    )
    own, other = pyramid([(3, 5), (3, 5)], batch=1)

    x, y = own[0].flatten(1).T, other[0].flatten(1).T
    queries = attention.query(attention.other_norm(y)).view(15, 2, 16)
    from_own = attention.own_key_value(attention.own_norm(x)).view(15, 2, 2, 8)
    from_other = attention.other_key_value(attention.other_norm(y)).view(15, 2, 2, 8)
    heads = []
    for head in range(2):
        key, value = torch.cat([from_own[:, :, head], from_other[:, :, head]], dim=2).unbind(1)
        heads.append(value @ (queries[:, head].T @ key / 16**0.5).softmax(1).T)
    x = x + attention.project(torch.cat(heads, dim=1))
    first, second, third = block.locality.convs
    assert [conv.kernel_size for conv in (first, second, third)] == [(1, 1), (3, 3), (1, 1)]
    x = x + third(second(first(block.locality.norm(x).T.view(1, -1, 3, 5)))).view(-1, 15).T
    layers = block.feed_forward
    x = x + layers.reduce(F.gelu(layers.expand(layers.norm(x))))
    torch.testing.assert_close(block(own, other), x.T.view(own.shape), atol=1e-4, rtol=1e-4)


def test_self_attention_reads_its_own_stream_twice():
    crossing = lively(CrossTaskTransformer(CHANNELS))
    alone = CrossTaskTransformer(CHANNELS, cross_task=False)
    alone.load_state_dict(crossing.state_dict())
    own, other = pyramid([(3, 5), (3, 5)])
    torch.testing.assert_close(alone(own, other), crossing(own, own))


def test_with_no_blocks_only_the_position_codes_remain():
    model, levels = tower(0, 0, num_stems=0), pyramid([(3, 5), (1, 2)])
    classes, boxes = model(levels)
    torch.testing.assert_close(classes, [x + model.class_position(x) for x in levels])
    torch.testing.assert_close(boxes, [x + model.box_position(x) for x in levels])


def test_memory_format_changes_nothing():
    model, levels = tower(num_stems=0).eval(), pyramid([(3, 5)])
    rearranged = [level.contiguous(memory_format=torch.channels_last) for level in levels]
    torch.testing.assert_close(model(levels), model(rearranged))


def test_empty_batch():
    model, levels = tower(), pyramid([(3, 5), (1, 1)], batch=0)
    classes, boxes = model(levels)
    assert [x.shape for x in classes + boxes] == [x.shape for x in levels] * 2
    sum(x.sum() for x in classes + boxes).backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_more_levels_than_one_launch_takes():
    model, levels = tower().eval(), pyramid([(2, 3)] * 17)
    torch.testing.assert_close(model(levels)[0][-1], model(levels[-1:])[0][0], atol=1e-4, rtol=1e-4)


def test_an_overflowed_gradient_stays_visible():
    model = tower()
    classes, _ = model(pyramid([(3, 5)]))
    gradient = torch.zeros_like(classes[0])
    gradient[0, 0, 0, 0] = torch.inf
    classes[0].backward(gradient)
    assert not model.stems[0].weight.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"channels": 48}, ValueError, "channels is 48; expected a multiple of 32"),
        ({"num_dat": -1}, ValueError, "num_dat is -1"),
        ({"num_cit": 1.5}, TypeError, "num_cit is 1.5"),
        ({"stripe": 0}, ValueError, "stripe is 0"),
        ({"locality": "papre"}, ValueError, "locality is 'papre'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message), torch.device("meta"):
        UniHead(**options)


@pytest.mark.parametrize(
    ("levels", "error", "message"),
    [
        (torch.ones(1, 32, 2, 2), TypeError, "levels is a Tensor; expected a list"),
        ([], ValueError, "levels is empty"),
        ([torch.ones(1, 16, 2, 2)], ValueError, "levels[0] has shape (1, 16, 2, 2)"),
        ([torch.ones(1, 32, 2, 2), torch.ones(2, 32, 1, 1)], ValueError, "expected (1, 32, H, W)"),
        ([torch.ones(1, 32, 0, 2)], ValueError, "levels[0] is 0×2"),
        ([torch.ones(1, 32, 2, 2).long()], TypeError, "levels[0] has type torch.int64"),
    ],
)
def test_bad_levels(levels, error, message):
    with pytest.raises(error, match=re.escape(message)):
        UniHead(CHANNELS)(levels)
