"""A residual sum and its LayerNorm, whose scale and shift the caller folds into the next layer."""

from unihead_ops.ops.tower.layer_norm.op import add_layer_norm

__all__ = ["add_layer_norm"]
