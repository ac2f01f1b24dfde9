"""One link of a chain of depthwise convolutions, GELUs and per-level BatchNorms."""

from unihead_ops.ops.depthwise.op import depthwise

__all__ = ["depthwise"]
