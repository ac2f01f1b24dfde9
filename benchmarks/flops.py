"""Our parameters and multiply-adds beside the papers': `python -m benchmarks.flops`.

UniHead's Tables I, III to V and VII to XI, and TSST's Table 1, for one 800×1280 image. With
`--latency`, each model also predicts on such an image, fused and eager.
"""

import argparse
import json
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from benchmarks.report.tables import milliseconds, table
from unihead_models import create_model
from unihead_models.detectors import flops
from unihead_ops import use_backend
from unihead_ops._measure import clocks

IMAGE_SIZE = (800, 1280)
_AS_RELEASED = {"fcos": {"caffe_style": True}}


class Row(NamedTuple):
    """A row of a paper's table, and the model that it stands for."""

    table: str
    name: str
    options: dict[str, Any]
    parameters: float  # millions, as printed
    macs: float | None  # billions, as printed


def _families(table: str, rows: dict[str, tuple[float, ...]], **options: Any) -> list[Row]:
    return [
        Row(table, f"{family}{head}_r50", options | _AS_RELEASED.get(family, {}), *figures)
        for family, row in rows.items()
        for head, figures in (("", row[:2]), ("_unihead", row[2:]))
    ]


def _ablation(table: str, parameters: float, macs: float, **options: Any) -> Row:
    return Row(table, "retinanet_unihead_r50", options, parameters, macs)


def _blocks(table: str, stems: int, dat: int, cit: int, parameters: float, macs: float) -> Row:
    return _ablation(table, parameters, macs, num_stems=stems, num_dat=dat, num_cit=cit)


def _tsst(shared: int, split: int, parameters: int) -> Row:
    options = {"num_classes": 91, "num_shared": shared, "num_split": split}
    return Row("TSST 1", "tsst_r50", options, parameters / 1e6, None)


# Parameters and multiply-adds with the parallel head, then with UniHead.
_COCO: dict[str, tuple[float, ...]] = {
    "retinanet": (37.74, 239.32, 37.34, 239.12),
    "fcos": (32.02, 200.55, 31.61, 200.31),
    "reppoints": (36.62, 218.07, 37.40, 243.02),
    "freeanchor": (37.74, 239.32, 37.34, 239.12),
    "atss": (32.07, 205.30, 31.66, 205.06),
    "gfl": (32.22, 208.39, 31.81, 208.16),
}
_VOC: dict[str, tuple[float, ...]] = {
    "retinanet": (36.49, 211.78, 36.09, 211.58),
    "fcos": (31.88, 197.60, 31.47, 197.36),
    "reppoints": (36.60, 217.74, 37.38, 242.69),
    "freeanchor": (36.49, 212.78, 36.09, 212.58),
    "atss": (31.93, 202.35, 31.52, 202.11),
    "gfl": (32.08, 205.44, 31.67, 205.21),
}
ROWS = [
    *_families("I", _COCO),
    # Table III gives ticks, not counts. These are the counts that give its parameters.
    _blocks("III", 1, 0, 0, 33.67, 152.60),
    _blocks("III", 0, 2, 0, 34.54, 173.49),
    _blocks("III", 0, 0, 2, 35.17, 190.41),
    _blocks("III", 3, 0, 0, 34.98, 180.42),
    _blocks("III", 0, 4, 0, 36.06, 204.32),
    _blocks("III", 0, 0, 3, 36.24, 216.27),
    _blocks("III", 0, 2, 2, 36.69, 225.21),
    _blocks("III", 1, 0, 2, 35.82, 204.32),
    _blocks("III", 1, 2, 0, 35.19, 187.40),
    _blocks("IV", 1, 1, 1, 35.51, 195.86),
    _blocks("IV", 1, 2, 2, 37.34, 239.12),
    _blocks("IV", 1, 3, 3, 39.17, 282.38),
    _blocks("IV", 1, 4, 4, 41.00, 325.64),
    _ablation("V", 37.28, 237.79, deformable=False),
    _ablation("VII", 37.34, 245.70, stripe=3),
    _ablation("VII", 37.34, 248.96, stripe=5),
    _ablation("VIII", 37.34, 239.01, cab=False),
    _ablation("IX", 37.34, 239.12, cross_task=False),
    _ablation("X", 37.31, 238.46, locality=None),
    *_families("XI", _VOC, num_classes=20),
    _tsst(3, 3, 44_243_161),
    _tsst(6, 3, 47_616_791),
    _tsst(3, 6, 50_678_423),
    _tsst(6, 6, 54_208_052),
]


@cache
def _count(name: str, options: str) -> flops.Counts:
    return flops.count(name, IMAGE_SIZE, **json.loads(options))


def compare(row: Row) -> dict[str, Any]:
    """A row's figures and ours, in millions of parameters and billions of multiply-adds."""
    ours = _count(row.name, json.dumps(row.options))
    return {
        "table": row.table,
        "model": row.name,
        "options": row.options,
        "parameters": ours.parameters / 1e6,
        "paper_parameters": row.parameters,
        "macs": ours.macs / 1e9,
        "paper_macs": row.macs,
    }


def latency(row: Row) -> dict[str, float]:
    """Seconds for one prediction with random weights: in float16 on a GPU, or else in float32."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = create_model(row.name, **row.options).to(device).eval()
    images = [torch.rand(3, *IMAGE_SIZE, device=device)]

    @torch.no_grad()
    def predict(form: Any) -> object:
        with use_backend(form), torch.autocast(device.type, enabled=device.type == "cuda"):
            return model(images)

    steps = {form: partial(predict, form) for form in ("fused", "eager")}
    for step in steps.values():
        step()
    return clocks.median_seconds(steps, device, budget=0.5)


def markdown_line(result: dict[str, Any]) -> str:
    """One result of `compare`, as a line under `header`."""
    options = ", ".join(f"{key}={value}" for key, value in result["options"].items())
    cells = [result["table"], f"`{result['model']}`", options]
    for figure in ("parameters", "macs"):
        ours, theirs = result[figure], result[f"paper_{figure}"]
        cells += [
            f"{ours:.2f}",
            f"{theirs:.2f} ({round(ours / theirs - 1, 3) + 0:+.1%})" if theirs else "",
        ]
    cells += [milliseconds(seconds) for seconds in result.get("seconds", {}).values()]
    return f"| {' | '.join(cells)} |"


def header(with_latency: bool = False) -> str:
    paper = "paper (ours differs by)"
    names = ["table", "model", "options", "parameters, M", paper, "multiply-adds, G", paper]
    return table(names + ["fused, ms", "eager, ms"] * with_latency, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=dict.fromkeys(row.table for row in ROWS))
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--latency", action="store_true", help="time each model too")
    arguments = parser.parse_args()
    results = (
        compare(row) | ({"seconds": latency(row)} if arguments.latency else {})
        for row in ROWS
        if arguments.table in (None, row.table)
    )
    if arguments.json:
        print(json.dumps({"rows": list(results)}))
        return
    print(header(arguments.latency))
    for result in results:
        print(markdown_line(result), flush=True)


if __name__ == "__main__":
    main()
