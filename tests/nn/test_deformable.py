import math

import pytest
import torch
import torchvision

from tests.ops.compare import assert_same
from tests.ops.recorder import record_operators
from tests.ops.test_deform_attn import sample_by_sample
from unihead_ops import nn, use_backend
from unihead_ops._core.levels import to_tokens


def test_deform_conv2d_is_torchvisions_module():
    options = {"kernel_size": (3, 2), "stride": 2, "padding": 1, "groups": 2}
    torch.manual_seed(3)
    theirs = torchvision.ops.DeformConv2d(4, 6, **options)
    torch.manual_seed(3)
    ours = nn.DeformConv2d(4, 6, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    inputs = torch.randn(2, 4, 7, 8), torch.randn(2, 12, 4, 5), torch.rand(2, 6, 4, 5)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


def test_a_new_pack_is_half_of_a_plain_convolution():
    pack, x = nn.ModulatedDeformConv2dPack(4, 6, 3, padding=2, dilation=2), torch.randn(2, 4, 7, 8)
    expected = torch.conv2d(x, pack.weight / 2, pack.bias, padding=2, dilation=2)
    torch.testing.assert_close(pack(x), expected)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pack_convolves_all_levels_at_once(backend, stride):
    pack = nn.ModulatedDeformConv2dPack(32, 32, 3, stride, 1, offset_groups=2).double()
    torch.nn.init.normal_(pack.conv_offset.weight, std=0.1)
    levels = [torch.randn(2, 32, *size).double() for size in [(9, 11), (5, 6), (1, 1)]]

    def by_torchvision(levels):
        outputs = []
        for level in levels:
            offset, logits = pack.conv_offset(level).split([36, 18], dim=1)
            window = {"stride": stride, "padding": 1, "mask": logits.sigmoid()}
            outputs.append(
                torchvision.ops.deform_conv2d(level, offset, pack.weight, pack.bias, **window)
            )
        return to_tokens(outputs)

    def results(function, levels):
        leaves = [*(level.requires_grad_() for level in levels), *pack.parameters()]
        output = function(levels)
        return dict(enumerate([output, *torch.autograd.grad(output.square().sum(), leaves)]))

    expected = results(by_torchvision, levels)
    pack.to(backend.device, torch.float32)
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual = results(pack.forward_levels, [x.detach().to(pack.weight) for x in levels])
    assert_same(actual, expected, 1e-4)


def test_attention_starts_with_each_head_looking_its_own_way():
    module = nn.MSDeformAttn()
    bias = module.sampling_offsets.bias.detach().view(8, 4, 4, 2)
    edge = [[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]]
    expected = torch.tensor(edge)[:, None, None] * torch.arange(1.0, 5)[:, None]
    torch.testing.assert_close(bias, expected.expand_as(bias))
    assert not module.sampling_offsets.weight.any()
    assert module.value_proj.weight.abs().max().item() == pytest.approx(
        math.sqrt(6 / 512), rel=0.01
    )


@pytest.mark.parametrize("form", ["fused", "eager"])
def test_attention_follows_its_definition(form):
    module, shapes = nn.MSDeformAttn(16, n_levels=2, n_heads=2, n_points=3), [(4, 6), (2, 3)]
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    query, points, memory = torch.randn(2, 5, 16), torch.rand(2, 5, 1, 2), torch.randn(2, 30, 16)
    padding = torch.rand(2, 30) < 0.3

    value = (module.value_proj(memory) * ~padding[..., None]).view(2, 30, 2, 8)
    offsets = module.sampling_offsets(query).view(2, 5, 2, 2, 3, 2)
    locations = points[:, :, None, :, None] + offsets / torch.tensor([[[6, 4]], [[3, 2]]])
    weights = module.attention_weights(query).view(2, 5, 2, 6).softmax(-1)
    attended = sample_by_sample(value, shapes, locations.flatten(3, 4), weights, [3, 3])
    with use_backend(form):
        actual = module(query, points, memory, torch.tensor(shapes), None, padding)
    torch.testing.assert_close(actual, module.output_proj(attended))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("references", [(1, 2), (2, 4)], ids=["points", "boxes"])
@torch.no_grad()
def test_a_decoder_projects_only_its_samples_unless_the_layer_is_hooked(references, padded):
    module, shapes = nn.MSDeformAttn(16, n_levels=2, n_heads=2, n_points=3), [(20, 30), (2, 3)]
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    padding = torch.rand(2, 606) < 0.3 if padded else None
    arguments = torch.randn(2, 5, 16), torch.rand(2, 5, *references), torch.randn(2, 606, 16)
    arguments += (shapes, None, padding)

    def assert_like_eager():
        with use_backend("eager"):
            expected = module(*arguments)
        torch.testing.assert_close(module(*arguments), expected)

    assert_like_eager()
    with record_operators() as calls:
        module(*arguments)
    assert {len(x.arguments[0]) for x in calls if "linear" in x.operator.name()} == {10}
    module.value_proj.register_forward_hook(lambda *call: call[2].relu())
    assert_like_eager()


@pytest.mark.parametrize("width", [16, 40])
@pytest.mark.parametrize("name", ["query", "input_flatten"])
def test_attention_refuses_features_of_the_wrong_width(name, width):
    features = {"query": torch.randn(1, 64, 32), "input_flatten": torch.randn(1, 64, 32)}
    features[name] = torch.randn(1, 64, width)
    with pytest.raises(ValueError, match=rf"shape \(64, {width}\); expected \(rows, 32\)"):
        nn.MSDeformAttn(32, 1, 4, 2)(
            **features, reference_points=torch.rand(1, 64, 1, 2), input_spatial_shapes=[(8, 8)]
        )
