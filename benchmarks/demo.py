"""The end of `make run`: one detector's prediction time, with and without the fused operators."""

import torch

from benchmarks.harness import OURS, Settings, measure
from benchmarks.report.tables import milliseconds
from benchmarks.suites.detectors import detectors


def main() -> None:
    if torch.cuda.is_available():
        settings = Settings(torch.device("cuda"), torch.float16)
    else:
        settings = Settings(torch.device("cpu"), torch.float32, image_size=(480, 640))
    (row,) = measure(next(detectors(settings)), settings)
    print(f"\n{row['work']}, {row['case']}, predicting with random weights:")
    for name, result in row["contenders"].items():
        print(f"  {'fused' if name == OURS else name:<22}{milliseconds(result['seconds']):>7} ms")


if __name__ == "__main__":
    main()
