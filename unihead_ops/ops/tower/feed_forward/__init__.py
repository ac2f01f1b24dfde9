"""A residual feed-forward block with its norm, for several streams with weights of their own."""

from unihead_ops.ops.tower.feed_forward.op import feed_forward

__all__ = ["feed_forward"]
