"""Attention between channels, from a Gram matrix over the tokens."""

from unihead_ops.ops.channel_attention.op import channel_attention, channel_attention_levels

__all__ = ["channel_attention", "channel_attention_levels"]
