"""`unihead train` for torchrun, where each process also records what it trained on and scored."""

import os
import sys
from pathlib import Path

import torch

from tests.models.samples import confident_model
from unihead_models.cli import main
from unihead_models.detectors.gfl import GFL
from unihead_models.training import task


def run(records):
    seen = {"objects": 0, "scored": []}
    detect_images, training_step = task.detect_images, task.DetectionTask.training_step

    def spy_on_training(self, batch, batch_index):
        seen["objects"] += sum(len(target["boxes"]) for target in batch.targets)
        return training_step(self, batch, batch_index)

    def spy_on_scoring(model, dataset, indices, workers):
        seen["scored"] += indices
        seen["state"] = {key: value.double().sum() for key, value in model.state_dict().items()}
        torch.save(seen, records / f"{os.environ['RANK']}.pt")
        return detect_images(model, dataset, indices, workers)

    task.detect_images, task.DetectionTask.training_step = spy_on_scoring, spy_on_training
    start = confident_model(num_dat=0, num_cit=1).state_dict()
    GFL.ease_start = lambda model: model.load_state_dict(start)
    main(sys.argv[2:])


if __name__ == "__main__":
    run(Path(sys.argv[1]))
