"""Prepares all of a block's parameters for its fused form, in one launch on a GPU."""

from unihead_ops.ops.tower.fold_layers.op import Layer, Stack, fold_layers

__all__ = ["Layer", "Stack", "fold_layers"]
