"""What the operator hands to a device's launch code."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """The inputs of both passes. The last dimension of each tensor is contiguous."""

    q: Tensor  # (B, S, heads, D), as are k and v.
    k: Tensor
    v: Tensor
    temperature: Tensor  # (heads,)
    sizes: list[int]
    normalize: bool

    @property
    def matrices_shape(self) -> tuple[int, ...]:
        """That of one D×D matrix for each image, level and head."""
        batch, _, heads, size = self.v.shape
        return batch, len(self.sizes) // 2, heads, size, size

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        """That of qᵀk, and below it, when normalising, a row each of q's and k's squared norms."""
        *matrices, rows, columns = self.matrices_shape
        return *matrices, rows + 2 * self.normalize, columns
