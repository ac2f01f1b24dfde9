"""The values that options take. The command lists them without importing torch."""

from typing import Literal

Device = Literal["auto", "cpu", "cuda", "mps"]
Format = Literal["coco", "voc", "yolo"]
LoggerName = Literal["tensorboard", "wandb", "mlflow"]
Orientation = Literal["upright", "stored"]
Precision = Literal["auto", "32", "bf16", "16"]
Strength = Literal["paper", "standard", "strong"]
