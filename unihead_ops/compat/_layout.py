"""The layout that other libraries give their results."""

from torch import Tensor


def row_major(tensor: Tensor) -> Tensor:
    """`tensor` with the strides of a new one, so that its caller can `view` it.

    Our convolution follows its input's memory format, and torchvision's and mmcv's do not.
    `contiguous` would leave the stride of an axis of size one, from which later layers take theirs.
    """
    return tensor.flatten().view(tensor.shape)
