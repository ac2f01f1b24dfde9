"""transformers' deformable attention, which its models reach in four ways."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from unihead_ops.compat._mixin import Mixin
from unihead_ops.nn._recognition import has_global_hooks
from unihead_ops.ops.deform_attn import deform_attn_samples, ms_deform_attn

ShapeList = Sequence[tuple[int, int]]


class _Sampler(Mixin):
    """The parameterless `MultiScaleDeformableAttention` that most of the models share."""

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: ShapeList,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        shapes = value_spatial_shapes_list
        return ms_deform_attn(value, shapes, None, sampling_locations, attention_weights)


class _Attention(Mixin):
    """A whole attention layer, so that the kernel also does the location arithmetic.

    That pays in an encoder, where the locations are as large as the values. It skips the layer's
    sampler, so the library's own `forward` runs whenever a user could miss that call.
    """

    mask_marks_padding = False

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Tensor | None = None,
        position_embeddings: Tensor | None = None,
        reference_points: Any = None,
        *,  # From here on, each model has its own order.
        spatial_shapes: Any = None,
        spatial_shapes_list: ShapeList | None = None,
        **others: Any,
    ) -> tuple[Tensor, Tensor]:
        if self._must_call_sampler():
            return super().forward(
                hidden_states,
                attention_mask,
                encoder_hidden_states,
                encoder_attention_mask,
                position_embeddings,
                reference_points,
                spatial_shapes=spatial_shapes,
                spatial_shapes_list=spatial_shapes_list,
                **others,
            )
        queries = hidden_states
        if position_embeddings is not None:
            queries = queries + position_embeddings
        value = self.value_proj(encoder_hidden_states)
        if attention_mask is not None:
            padding = attention_mask if self.mask_marks_padding else ~attention_mask
            value = value.masked_fill(padding[..., None], 0)

        output, weights = self._attend(
            value.unflatten(2, (self.n_heads, -1)),
            spatial_shapes if spatial_shapes_list is None else spatial_shapes_list,
            self.sampling_offsets(queries).unflatten(2, (self.n_heads, -1, 2)),
            self.attention_weights(queries).unflatten(2, (self.n_heads, -1)),
            reference_points,
        )
        return self.output_proj(output), weights

    def _must_call_sampler(self) -> bool:
        """Whether the layer has a sampler module that someone has hooked or replaced."""
        sampler = getattr(self, "attn", None)
        if sampler is None:
            return False
        return bool(
            type(sampler).forward is not _Sampler.forward
            or "forward" in vars(sampler)
            or sampler._forward_pre_hooks
            or sampler._forward_hooks
            or sampler._backward_pre_hooks
            or sampler._backward_hooks
            or has_global_hooks()
        )

    def _attend(
        self, value: Tensor, shapes: ShapeList, offsets: Tensor, logits: Tensor, reference: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The attended values, and the weights, which a caller may ask the model for."""
        reference = reference.expand(value.shape[0], -1, self.n_levels, -1)
        points = [self.n_points] * self.n_levels
        output = deform_attn_samples(value, shapes, offsets, logits, points, reference)
        return output, logits.softmax(-1).unflatten(3, (self.n_levels, self.n_points))


class _PixelDecoderAttention(_Attention):
    mask_marks_padding = True


class _RTDetrV2Attention(_Attention):
    @classmethod
    def obstacle(cls, module: nn.Module) -> str | None:
        return unless_bilinear(module.method) or super().obstacle(module)

    def _attend(
        self, value: Tensor, shapes: ShapeList, offsets: Tensor, logits: Tensor, reference: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The kernel's unit is half a box; this model's is a setting.
        offsets = offsets * (2 * self.offset_scale)
        output, weights = super()._attend(value, shapes, offsets, logits, reference)
        return output, weights.flatten(3)


class _DFineAttention(Mixin):
    """This layer keeps its sampling function in an attribute, which a property outranks."""

    @classmethod
    def obstacle(cls, module: nn.Module) -> str | None:
        return unless_bilinear(module.decoder_method)

    @property
    def ms_deformable_attn_core(self) -> Callable[..., Tensor]:
        return _sample_with_point_counts


def _sample_with_point_counts(
    value: Tensor,
    shapes: ShapeList,
    locations: Tensor,
    weights: Tensor,
    points: list[int],
    method: str,
) -> Tensor:
    return deform_attn_samples(value, shapes, locations, weights, points)


def unless_bilinear(method: object) -> str | None:
    return None if method == "default" else f"its sampling method is {method!r}, not bilinear"


_MODELS = "transformers.models.*."

MIXINS: dict[str, type[Mixin]] = {
    _MODELS + "MultiScaleDeformableAttention": _Sampler,
    _MODELS + "DeformableDetrMultiscaleDeformableAttention": _Attention,
    _MODELS + "*GroundingDinoMultiscaleDeformableAttention": _Attention,
    _MODELS + "Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention": _PixelDecoderAttention,
    _MODELS + "OneFormerPixelDecoderEncoderMultiscaleDeformableAttention": _PixelDecoderAttention,
    _MODELS + "RTDetrV2MultiscaleDeformableAttention": _RTDetrV2Attention,
    _MODELS + "DFineMultiscaleDeformableAttention": _DFineAttention,
    _MODELS + "Deimv2MultiscaleDeformableAttention": _DFineAttention,
}
