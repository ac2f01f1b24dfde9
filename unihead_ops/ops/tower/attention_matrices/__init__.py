"""A pair of CIT blocks' whole attention, as one matrix for each image and level."""

from unihead_ops.ops.tower.attention_matrices.op import attention_matrices

__all__ = ["attention_matrices"]
