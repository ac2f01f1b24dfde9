"""Multi-scale deformable attention as a module."""

import math

import torch
from torch import Tensor, nn

from unihead_ops._core.torch_private import has_global_hooks
from unihead_ops.nn._recognition import has_parameters, infers_on_cpu, is_stock
from unihead_ops.nn.linear import WideLinear
from unihead_ops.ops.deform_attn import deform_attn_samples
from unihead_ops.ops.deform_attn.table import Shapes

_GATHER_COST = 16  # Of a gathered multiply-add on a CPU, over one of a matrix multiplication.


class MSDeformAttn(nn.Module):
    """Deformable DETR's module, with its arguments, state dict and initial values.

    The softmax and the location arithmetic run inside the kernel.
    """

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        if n_heads < 1 or d_model % n_heads:
            raise ValueError(f"n_heads is {n_heads}; expected a divisor of d_model, {d_model}")
        self.d_model, self.n_levels = d_model, n_levels
        self.n_heads, self.n_points = n_heads, n_points
        samples = n_heads * n_levels * n_points
        self.sampling_offsets = WideLinear(d_model, 2 * samples)
        self.attention_weights = WideLinear(d_model, samples)
        self.value_proj = WideLinear(d_model, d_model)
        self.output_proj = WideLinear(d_model, d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts out looking its own way, at 1, 2, … steps, with equal weights."""
        for parameter in self.parameters():
            parameter.zero_()
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)

        angles = torch.arange(self.n_heads) * (2 * math.pi / self.n_heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=-1)
        directions /= directions.abs().amax(dim=-1, keepdim=True)
        steps = torch.arange(1, self.n_points + 1)
        bias = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        bias.copy_(directions[:, None, None] * steps[:, None])

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Shapes,
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attends from each query to a few points around its reference.

        Args:
            query: `(B, Q, d_model)`.
            reference_points: `(B, Q, L, 2)` as `(x, y)`, or `(B, Q, L, 4)` as centres and sizes,
                with each level spanning 0 to 1. An `L` of 1 serves every level.
            input_flatten: `(B, S, d_model)`, the levels' pixels one after another.
            input_spatial_shapes: Each level's `(H, W)`, as a list or a tensor.
            input_level_start_index: Ignored, since it follows from the shapes.
            input_padding_mask: `(B, S)`, true at padding.

        Returns:
            `(B, Q, d_model)`.
        """
        samples_first = self._should_sample_first(query, input_flatten)
        attended = (self._sample_then_project if samples_first else self.attend)(
            input_flatten if samples_first else self.value_proj(input_flatten),
            self.sampling_offsets(query),
            self.attention_weights(query),
            reference_points,
            input_spatial_shapes,
            input_padding_mask,
        )
        return self.output_proj(attended)

    def attend(
        self,
        value: Tensor,
        offsets: Tensor,
        logits: Tensor,
        references: Tensor,
        shapes: Shapes,
        padding: Tensor | None,
        leading: tuple[int, int] | None = None,
    ) -> Tensor:
        """What `forward` does between its projections.

        Given `leading`, which is `(B, Q)`, the three projections are matrices of all images' rows.
        """
        of_queries = leading or offsets.shape[:-1]
        of_pixels = (leading[0], -1) if leading else value.shape[:-1]
        heads, samples = self.n_heads, self.n_levels * self.n_points
        value = value.reshape(*of_pixels, heads, self.d_model // heads)
        offsets = offsets.reshape(*of_queries, heads, samples, 2)
        logits = logits.reshape(*of_queries, heads, samples)
        return self._sample(value, offsets, logits, references, shapes, padding)

    def _sample(
        self,
        value: Tensor,
        offsets: Tensor,
        logits: Tensor,
        references: Tensor,
        shapes: Shapes,
        padding: Tensor | None,
    ) -> Tensor:
        if padding is not None:
            value = value.masked_fill(padding[..., None, None], 0)
        if references.ndim == 4 and references.shape[2] == 1:
            references = references.expand(-1, -1, self.n_levels, -1)
        points = [self.n_points] * self.n_levels
        return deform_attn_samples(value, shapes, offsets, logits, points, references)

    def _should_sample_first(self, query: Tensor, pixels: Tensor) -> bool:
        """A decoder samples so few pixels that projecting them all is most of its time."""
        if not (infers_on_cpu(pixels) and query.ndim == pixels.ndim == 3):
            return False
        corners = 4 * query.shape[1] * self.n_heads * self.n_levels * self.n_points
        return (
            _GATHER_COST * corners < pixels.shape[1] * self.d_model
            and pixels.shape[2] == self.d_model
            and is_stock(self.value_proj, WideLinear)
            and has_parameters(self.value_proj, (self.d_model, self.d_model), bias=True)
            and not has_global_hooks()
        )

    def _sample_then_project(
        self,
        pixels: Tensor,
        offsets: Tensor,
        logits: Tensor,
        references: Tensor,
        shapes: Shapes,
        padding: Tensor | None,
    ) -> Tensor:
        """`attend` on `value_proj(pixels)`. Both are linear, so for each head's rows `W` and `b`:

            Σ wᵢ (W xᵢ + b) = W Σ wᵢ xᵢ + b Σ wᵢ,  over the corners that are on the image

        Each head of each query becomes a query of its own, which reads all the channels.
        """
        (batch, queries, _), heads = logits.shape, self.n_heads
        rows = batch, queries * heads, 1, self.n_levels * self.n_points
        places = offsets.reshape(*rows, 2), logits.reshape(rows)
        references = references.repeat_interleave(heads, 1)
        sums, totals = (
            self._sample(x[:, :, None], *places, references, shapes, padding).unflatten(
                1, (queries, heads)
            )
            for x in (pixels, pixels.new_ones(*pixels.shape[:2], 1))
        )
        weight, bias = self.value_proj.weight, self.value_proj.bias
        projected = torch.einsum("bqhc,hdc->bqhd", sums, weight.unflatten(0, (heads, -1)))
        return projected.addcmul_(totals, bias.view(heads, -1)).flatten(2)
