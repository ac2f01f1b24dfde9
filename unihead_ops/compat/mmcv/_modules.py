"""Forward passes for mmcv's modules that call our operators directly.

Going around mmcv's `autograd.Function`s saves their copies, keeps coordinates precise under
autocast, lifts the rule that `im2col_step` divides the batch, and lets a model compile and export.
"""

from typing import Any

from torch import Tensor

from unihead_ops.compat._mixin import Mixin
from unihead_ops.compat.mmcv._deformable import convolve
from unihead_ops.ops.deform_attn import deform_attn_samples


def _convolve(conv: Mixin, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    window = conv.stride, conv.padding, conv.dilation
    return convolve(x, offset, mask, conv.weight, getattr(conv, "bias", None), window)


class _DeformConv(Mixin):
    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _convolve(self, x, offset)


class _DeformConvPack(Mixin):
    def forward(self, x: Tensor) -> Tensor:
        return _convolve(self, x, self.conv_offset(x))


class _ModulatedDeformConv(Mixin):
    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _convolve(self, x, offset, mask)


class _ModulatedDeformConvPack(Mixin):
    def forward(self, x: Tensor) -> Tensor:
        predicted = self.conv_offset(x)
        taps = predicted.shape[1] // 3
        offset, mask_logits = predicted.split([2 * taps, taps], dim=1)
        return _convolve(self, x, offset, mask_logits.sigmoid())


class _Attention(Mixin):
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Any = None,
        spatial_shapes: Any = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        identity = kwargs.get("residual", identity)  # Its older name.
        identity = query if identity is None else identity
        value = query if value is None else value
        if query_pos is not None:
            query = query + query_pos
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)

        projected = self.value_proj(value)
        if key_padding_mask is not None:
            projected = projected.masked_fill(key_padding_mask[..., None], 0)
        attended = deform_attn_samples(
            projected.unflatten(2, (self.num_heads, -1)),
            spatial_shapes,
            self.sampling_offsets(query).unflatten(2, (self.num_heads, -1, 2)),
            self.attention_weights(query).unflatten(2, (self.num_heads, -1)),
            [self.num_points] * self.num_levels,
            reference_points.expand(*query.shape[:2], self.num_levels, -1),
        )
        output = self.output_proj(attended)
        # A sum takes its first term's layout, so the terms are in mmcv's order.
        return self.dropout(output if self.batch_first else output.transpose(0, 1)) + identity


MIXINS: dict[str, type[Mixin]] = {
    "mmcv.ops.deform_conv.DeformConv2d": _DeformConv,
    "mmcv.ops.deform_conv.DeformConv2dPack": _DeformConvPack,
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2d": _ModulatedDeformConv,
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2dPack": _ModulatedDeformConvPack,
    "mmcv.ops.multi_scale_deform_attn.MultiScaleDeformableAttention": _Attention,
}
