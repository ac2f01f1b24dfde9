"""The README's table: a few speed-ups, each in its worst standard case."""

from benchmarks.report.goals import BACKWARD, FORWARD, STEP, Goal
from benchmarks.report.tables import Results, table

# A work, a contender, and what the README calls it.
LINES = (
    ("deformable convolution", "torchvision", "torchvision"),
    ("deformable attention, encoder", "grid_sample", "the `grid_sample` form"),
    ("deformable attention, encoder", "original kernel", "torch-ms-deform-attn"),
    ("dual-axial attention", "SDPA", "`scaled_dot_product_attention`"),
    ("channel attention", "eager", "eager PyTorch"),
    ("UniHead tower", "eager + torchvision", "eager, with torchvision's convolution"),
    ("TSST", "eager + grid_sample", "eager, with `grid_sample`"),
    ("transformers Deformable DETR", "eager", "itself, before `accelerate`"),
)
HEADER = ("work", "against", "forward", "with backward")


def headline_table(results: Results) -> str:
    def worst(work: str, peer: str, passes: tuple[str, ...]) -> str:
        ratios = [ratio for ratio, _ in Goal(work, passes, 1, (peer,)).ratios(results["rows"])]
        return f"{min(ratios):.{0 if min(ratios) >= 10 else 1}f}×" if ratios else "–"

    return table(
        HEADER,
        (
            [work, name, worst(work, peer, FORWARD), worst(work, peer, BACKWARD + STEP)]
            for work, peer, name in LINES
        ),
    )
