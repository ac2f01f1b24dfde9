"""nn.DCNv3 and nn.DCNv4. tests/compat/test_real_code.py compares them with their authors' own."""

import pytest
import torch
from torch.nn.functional import avg_pool2d

from unihead_ops.nn import DCNv3, DCNv4


def shapes(module):
    return {name: tuple(x.shape) for name, x in module.state_dict().items() if "bias" not in name}


def test_the_state_dicts_have_their_authors_names():
    assert shapes(DCNv3(32, dw_kernel_size=5, center_feature_scale=True, remove_center=True)) == {
        "center_feature_scale_proj_weight": (4, 32),
        "dw_conv.0.weight": (32, 1, 5, 5),
        "dw_conv.1.1.weight": (32,),
        "offset.weight": (64, 32),
        "mask.weight": (32, 32),
        "input_proj.weight": (32, 32),
        "output_proj.weight": (32, 32),
    }
    assert "dw_conv.1.0.running_mean" in shapes(DCNv3(norm_layer="BN"))
    assert shapes(DCNv4(32, group=2, dw_kernel_size=3, act_layer="GELU")) == {
        "offset_mask_dw.weight": (32, 1, 3, 3),
        "offset_mask.weight": (56, 32),
        "value_proj.weight": (32, 32),
        "output_proj.weight": (32, 32),
    }


@pytest.mark.parametrize("gated", [False, True])
def test_dcnv3_starts_as_an_average_of_its_window(gated):
    layer, x = DCNv3(32, center_feature_scale=gated), torch.randn(2, 5, 7, 32)
    value = layer.input_proj(x)
    average = avg_pool2d(value.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1)
    expected = layer.output_proj((average + value) / 2 if gated else average)
    torch.testing.assert_close(layer(x), expected)


@torch.no_grad()
def test_dcnv4_reads_each_groups_offsets_and_then_its_weights():
    layer, x = DCNv4(4, group=2, without_pointwise=True), torch.randn(1, 5, 7, 4)
    second_group = layer.offset_mask.bias[27:54]
    second_group[2 * 4], second_group[18 + 4] = 2, 3  # The middle tap's dx, and its weight.
    expected = torch.zeros_like(x)
    expected[:, :, :-2, 2:] = 3 * x[:, :, 2:, 2:]
    torch.testing.assert_close(layer(x.flatten(1, 2), (5, 7)), expected.flatten(1, 2))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: DCNv3(30), "channels is 30; expected a multiple of 4"),
        (lambda: DCNv3(stride=2), "expected stride = 1"),
        (lambda: DCNv4(kernel_size=5), "2·pad = "),
        (lambda: DCNv3(act_layer="Mish"), "act_layer is 'Mish'"),
        (lambda: DCNv3(norm_layer="GN"), "norm_layer is 'GN'"),
        (lambda: DCNv3()(torch.zeros(1, 64, 5, 5)), r"expected \(batch, height, width, 64\)"),
        (lambda: DCNv4()(torch.zeros(1, 35, 64)), "shape is None; expected .* 35 pixels"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()
