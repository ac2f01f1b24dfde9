"""Deformable DETR's encoder and decoder layers, and its predictors."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from unihead_models.parts.layers import WIDTH, with_class_prior
from unihead_models.parts.transformer.geometry import TokenLayout
from unihead_ops._backends.memory import new_buffer
from unihead_ops.nn import MSDeformAttn
from unihead_ops.nn._recognition import has_parameters, infers_on_cpu
from unihead_ops.nn.linear import WideLinear
from unihead_ops.ops.tower.layer_norm import add_layer_norm

LEVELS, HEADS, POINTS = 4, 8, 4
_HIDDEN = 1024

_Module = TypeVar("_Module", bound=nn.Module)


def xavier(module: _Module) -> _Module:
    """Makes every matrix of `module` Xavier-uniform."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return module


class _AddAndNorm(nn.LayerNorm):  # Pickled detectors hold this name.
    def __init__(self, dropout: float) -> None:
        super().__init__(WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:  # type: ignore[override]
        update = self.dropout(update)
        if not (infers_on_cpu(x) and has_parameters(self, x.shape[-1:], bias=True)):
            return super().forward(x + update)
        normal = add_layer_norm(x, update, eps=self.eps)[1]
        return torch.addcmul(self.bias, normal, self.weight, out=normal)


def _placed(x: Tensor, position: Tensor) -> Tensor:
    """In recycled memory if it can be, since new pages cost a CPU more than the sum."""
    return torch.add(x, position, out=new_buffer(x, x.shape)) if infers_on_cpu(x) else x + position


class EncoderLayer(nn.Module):
    """Deformable attention into a memory, then a feed-forward network."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attention = MSDeformAttn(WIDTH, LEVELS, HEADS, POINTS)
        self.attention_norm = _AddAndNorm(dropout)
        self.expand = xavier(WideLinear(WIDTH, _HIDDEN))
        self.dropout = nn.Dropout(dropout)
        self.contract = xavier(WideLinear(_HIDDEN, WIDTH))
        self.feed_forward_norm = _AddAndNorm(dropout)

    def forward(
        self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor, layout: TokenLayout
    ) -> Tensor:
        """`references` are `(B, N, levels, 2 or 4)`, as from `layout.on_each_level`."""
        placed = _placed(x, position)
        read = self.attention(placed, references, memory, layout.shapes, None, layout.padding)
        x = self.attention_norm(x, read)
        # PyTorch's product of matrices is no view, so overwriting it costs autograd nothing.
        hidden = self.dropout(self.expand(x.flatten(0, 1)).relu_())
        return self.feed_forward_norm(x, self.contract(hidden).view_as(x))


class DecoderLayer(EncoderLayer):
    """Self-attention among the queries, then what an encoder layer does."""

    def __init__(self, dropout: float) -> None:
        super().__init__(dropout)
        self.self_attention = xavier(nn.MultiheadAttention(WIDTH, HEADS, dropout, batch_first=True))
        self.self_attention_norm = _AddAndNorm(dropout)

    def forward(
        self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor, layout: TokenLayout
    ) -> Tensor:
        placed = x + position
        mixed, _ = self.self_attention(placed, placed, x, need_weights=False)
        x = self.self_attention_norm(x, mixed)
        return super().forward(x, position, references, memory, layout)


class Predictor(nn.Module):
    """Class logits, and a correction to a box, from a query or token."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.classifier = with_class_prior(WideLinear(WIDTH, num_classes))
        last = WideLinear(WIDTH, 4)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.regressor = nn.Sequential(
            WideLinear(WIDTH, WIDTH), nn.ReLU(), WideLinear(WIDTH, WIDTH), nn.ReLU(), last
        )

    def logits(self, x: Tensor) -> Tensor:
        """Class logits, in float32."""
        return self.classifier(x).float()

    def boxes(self, x: Tensor, start_logits: Tensor) -> Tensor:
        """`(centre, size)` boxes over the image's size, corrected from the logits of others."""
        return corrected(start_logits, self.regressor(x))


def corrected(start_logits: Tensor, corrections: Tensor) -> Tensor:
    """Float32 boxes, from the logits of others and a regressor's output."""
    return torch.sigmoid(corrections.float() + start_logits)


def logit(boxes: Tensor) -> Tensor:
    """The inverse of the sigmoid, kept finite."""
    return (boxes.clamp(min=1e-5) / (1 - boxes).clamp(min=1e-5)).log()
