"""One link of a chain of depthwise convolutions, GELUs and per-level BatchNorms."""

from unihead_ops.ops.tower.depthwise.op import depthwise

__all__ = ["depthwise"]
