"""The speed goals, each a ratio to the fastest of some peers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness import OURS

Row = dict[str, Any]

FORWARD, BACKWARD, STEP = ("forward",), ("forward+backward",), ("step",)
BOTH = FORWARD + BACKWARD
ANY_PEER = ()
ATTENTION_KERNELS = ("deformops triton", "deformops cuda", "original kernel", "FlashDeformAttn")
EAGER_ATTENTION = ("eager", "grid_sample")
PLAIN = ("plain convolution",)
EAGER_TOWER = ("eager + torchvision",)


@dataclass(frozen=True)
class Goal:
    work: str
    passes: tuple[str, ...]
    ratio: float
    against: tuple[str, ...] = ANY_PEER
    metric: str = "seconds"

    def ratios(self, rows: Sequence[Row]) -> Iterator[tuple[float, str]]:
        """For each standard case that has one of the peers: the ratio, and the peer's name."""
        for row in rows:
            applies = row["standard"] and row["work"] == self.work and row["pass"] in self.passes
            if applies and (found := best_peer(row, self.against, self.metric)):
                yield found


def best_peer(
    row: Row, among: tuple[str, ...] = ANY_PEER, metric: str = "seconds"
) -> tuple[float, str] | None:
    """The best peer's cost over ours, and its name."""
    ours = row["contenders"][OURS][metric]
    costs = [
        (result[metric] / ours, name)
        for name, result in row["contenders"].items()
        if (name in among if among else result["peer"]) and ours and result[metric] is not None
    ]
    return min(costs, default=None)


def _on_any_cpu(*, dual_axial: float, tower: float) -> list[Goal]:
    return [
        Goal("deformable convolution", FORWARD, 0.8, PLAIN),
        Goal("deformable convolution", BACKWARD, 10, ("torchvision",)),
        Goal("deformable convolution, other layers", FORWARD, 0.65, PLAIN),
        Goal("deformable convolution, other layers", BACKWARD, 0.5, PLAIN),
        Goal("deformable attention, encoder", FORWARD, 40, ("grid_sample",)),
        Goal("deformable attention, encoder", BACKWARD, 25, ("grid_sample",)),
        Goal("dual-axial attention", BOTH, dual_axial, ("SDPA",)),
        Goal("channel attention", BOTH, 3, ("eager",)),
        Goal("UniHead tower", BOTH, tower, EAGER_TOWER),
        Goal("GFL-UniHead", STEP, 1, ("plain head",)),
        Goal("GFL-UniHead, deployed", FORWARD, 1.5),
        Goal("TSST, deployed", FORWARD, 2),
    ]


def goals_for(machine: Mapping[str, Any], dtype: str) -> list[Goal]:
    """There are none for other types and instruction sets."""
    if machine["device"] == "cuda":
        return GOALS["cuda"] if dtype == "float16" else []
    if dtype == "bfloat16" and machine["instruction_set"] == "avx512":
        return GOALS["bfloat16"]
    return GOALS.get(machine["instruction_set"], []) if dtype == "float32" else []


GOALS = {
    "cuda": [
        Goal("deformable convolution", BOTH, 4),
        Goal("deformable attention, encoder", BOTH, 2, ATTENTION_KERNELS),
        Goal("deformable attention, encoder", BOTH, 10, EAGER_ATTENTION),
        Goal("deformable attention, decoder", BOTH, 1, ATTENTION_KERNELS),
        Goal("dual-axial attention", BOTH, 3),
        Goal("channel attention", BOTH, 2),
        Goal("UniHead tower", BOTH, 3, EAGER_TOWER),
        Goal("UniHead tower", BOTH, 2, ("compiled",)),
        Goal("UniHead tower", BACKWARD, 2, EAGER_TOWER, "peak_bytes"),
        Goal("GFL-UniHead", STEP, 2, EAGER_TOWER),
        Goal("GFL-UniHead", STEP, 1.3),
        Goal("TSST", STEP, 2, ("eager + grid_sample",)),
        Goal("TSST", STEP, 1.3),
    ],
    "bfloat16": [Goal("deformable convolution", BOTH, 0.7, PLAIN)],
    "avx2": _on_any_cpu(dual_axial=2.5, tower=3),
    "avx512": [
        *_on_any_cpu(dual_axial=4, tower=4),
        Goal("UniHead tower", BACKWARD, 2, EAGER_TOWER, "peak_bytes"),
        Goal("GFL-UniHead", FORWARD, 1, ("plain head",)),
        Goal("TSST", FORWARD + STEP, 2, ("eager + grid_sample",)),
        Goal("transformers Deformable DETR", FORWARD, 1.5),
        Goal("transformers RT-DETR", FORWARD, 1),
        Goal("transformers Mask2Former", FORWARD, 1),
        Goal("dcnv3", BOTH, 10, ("InternImage's PyTorch form",)),
        Goal("BiRefNet", FORWARD, 1.55),
        Goal("Grounding DINO", FORWARD, 1.55),
        Goal("InternImage", FORWARD, 1.65),
        Goal("BasicVSR++", FORWARD, 2.3),
        *(
            Goal(model, FORWARD, 1)
            for model in (
                "ProPainter",
                "DINOv3",
                "RF-DETR",
                "Ultralytics RT-DETR",
                "RT-DETRv2",
                "D-FINE",
            )
        ),
    ],
}


@dataclass(frozen=True)
class HostGoal:
    rival: str
    ratio: float  # The rival's host time over ours, in every pass.
    launches: Mapping[str, int] = field(default_factory=dict)  # At most, by pass.


HOST_GOALS = {
    "tower": HostGoal("eager + torchvision", 8, {"forward": 80, "forward+backward": 250}),
    "deform_conv2d": HostGoal("torchvision", 2),
    "dual_axial_attention": HostGoal("SDPA", 2),
    "channel_attention": HostGoal("eager", 2),
    "ms_deform_attn": HostGoal("grid_sample", 4),
    "gfl_unihead_r50": HostGoal("eager + torchvision", 3),
    "tsst_r50": HostGoal("eager + grid_sample", 2),
}
