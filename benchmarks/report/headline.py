"""The README's table: a few speed-ups, each from its worst standard case to its best."""

from collections.abc import Sequence

from benchmarks.report.goals import ANY_PEER, BACKWARD, FORWARD, STEP, Goal
from benchmarks.report.tables import Results, table

# A workload, what the README calls it, and the contender that users know.
LINES = (
    ("deformable convolution", "deformable convolution, 256 channels", "torchvision"),
    ("deformable convolution, other layers", "the same, on other models' layers", "torchvision"),
    ("deformable attention, encoder", "deformable attention, encoder", "grid_sample"),
    ("dual-axial attention", "dual-axial attention", "SDPA"),
    ("channel attention", "channel attention", "eager"),
    ("UniHead tower", "UniHead tower", "eager + torchvision"),
    ("GFL-UniHead, deployed", "one prediction of GFL-UniHead", "ONNX Runtime"),
    ("TSST, deployed", "one prediction of TSST", "ONNX Runtime"),
)
HEADER = (
    "workload",
    "familiar peer",
    "forward",
    "with backward",
    "fastest peer, forward",
    "with backward",
)
_NAMES = {"original kernel": "torch-ms-deform-attn", "compiled": "`torch.compile`"}


def headline_table(runs: Sequence[Results]) -> str:
    """Over the float32 runs on a CPU, whatever their instruction sets."""
    rows = [
        row
        for run in runs
        if run["judged"] and (run["machine"]["device"], run["dtype"]) == ("cpu", "float32")
        for row in run["rows"]
    ]

    def cell(work: str, passes: tuple[str, ...], against: tuple[str, ...]) -> str:
        if not (found := sorted(Goal(work, passes, 1, against).ratios(rows))):
            return "–"
        ends = (f"{x:.{0 if x >= 9.95 else 1}f}" for x, _ in (found[0], found[-1]))
        peers = ", ".join(dict.fromkeys(_NAMES.get(name, name) for _, name in found))
        return "–".join(dict.fromkeys(ends)) + ("×" if against else f"× {peers}")

    def line(work: str, title: str, familiar: str) -> list[str]:
        kinds, passes = ((familiar,), ANY_PEER), (FORWARD, BACKWARD + STEP)
        return [title, familiar, *(cell(work, x, against) for against in kinds for x in passes)]

    return table(HEADER, (line(*entry) for entry in LINES))
