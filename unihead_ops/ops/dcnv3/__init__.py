"""The sampling step of DCNv3 and DCNv4."""

from unihead_ops.ops.dcnv3.op import dcnv3

__all__ = ["dcnv3"]
