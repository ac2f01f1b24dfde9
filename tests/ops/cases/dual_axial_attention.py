import torch

from tests.ops.cases.case import Case
from unihead_ops import dual_axial_attention, reference


def make(batch, height, width, heads=4, head_size=16, stripe=3, cab="both", scale=None):
    """Stripes by default: they are the general case, and make fewer programs to interpret."""
    return {
        "q": torch.randn(batch, height, width, 2, heads, head_size),
        "k": torch.randn(batch, height, width, 2, heads, head_size),
        "v": torch.randn(batch, height, width, heads, head_size),
        "scale": scale,
        "stripe": stripe,
        "cab_weight": torch.randn(2, heads * head_size, 3, 3) / 3 if cab else None,
        "cab_bias": torch.randn(2, heads * head_size) if cab == "both" else None,
    }


CASE = Case(
    dual_axial_attention, reference.dual_axial_attention, make, precise=("cab_weight", "cab_bias")
)
