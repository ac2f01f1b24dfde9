import torch

from tests.ops.cases.case import Case
from tests.ops.cases.deform_conv import between_pixels
from unihead_ops import ms_deform_attn, reference


def make(batch, height, width, levels=2, heads=2, head_size=32, points=4, queries=None):
    shapes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(levels)]
    queries = height * width if queries is None else queries
    sizes = torch.tensor(shapes).flip(1)[:, None]
    # A margin around the map puts some samples on its border, and some off it.
    pixels = torch.rand(batch, queries, heads, levels, points, 2) * (sizes + 3) - 2
    return {
        "value": torch.randn(batch, sum(h * w for h, w in shapes), heads, head_size),
        "spatial_shapes": shapes,
        "level_start_index": None,
        "sampling_locations": (between_pixels(pixels) + 0.5) / sizes,
        "attention_weights": torch.rand(batch, queries, heads, levels, points),
    }


CASE = Case(
    ms_deform_attn,
    reference.ms_deform_attn,
    make,
    precise=("sampling_locations", "attention_weights"),
)
