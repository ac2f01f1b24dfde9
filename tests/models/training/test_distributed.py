import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from tests.models.samples import (
    HEIGHT,
    WIDTH,
    coco_document,
    confident_model,
    tiny_training,
    unihead,
    write_coco,
)
from tests.models.training.runs import read_log
from unihead_models import predict
from unihead_models.data import load_dataset
from unihead_models.data.loading import SimilarShapeSampler

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_THIS_MACHINE = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", *map(str, arguments)],
        env=os.environ | ON_THIS_MACHINE,
        capture_output=True,
        text=True,
        timeout=600,
    )


def write_uneven_data(root):
    """Four training images, whose objects all go to process 0, and five to validate on."""
    first = SimilarShapeSampler(np.array([(WIDTH, HEIGHT)] * 4), 2, seed=0, world_size=2)
    lucky = [index for ((index, *_),) in first]
    objects = [[(0, [8, 8, 40, 40])] if index in lucky else [] for index in range(4)]
    write_coco(root, splits=["train"], objects=objects)
    # Each image is labelled with other detections of the first weights, so the AP is far from
    # both 0 and 1, and changes if one image's detections are credited to another.
    model, dataset = (
        confident_model(num_dat=0, num_cit=1),
        load_dataset(write_coco(root, splits=["val"]), "val"),
    )
    found = [predict(model, image, threshold=0) for image, _ in dataset]
    labelled = [[(int(f.labels[n]), f.boxes[n].tolist())] for n, f in enumerate(found)]
    write_coco(root, coco_document(labelled), splits=["val"])
    return root


def test_two_processes(capsys, tmp_path, out):
    data = write_uneven_data(tmp_path / "data")
    command = tiny_training(data, out, "--epochs", 1, "--lr", 1e-6, "--device", "cpu")
    command += ["--augment", "paper", "--average"]  # A mosaic would bring in objects.
    result = torchrun("tests.models.training.spied_train", tmp_path, *command)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Finished") == result.stderr.count("Found COCO") == 1

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert (first["objects"], second["objects"]) == (2, 0)
    assert (first["scored"], second["scored"]) == ([0, 2, 4], [1, 3])
    torch.testing.assert_close(first["state"], second["state"], atol=0, rtol=0)

    alone = json.loads(unihead(capsys, "eval", out, "--data", data, "--json").out)
    assert 0.02 < alone["AP"] < 0.98
    assert read_log(out)[0]["AP"] == pytest.approx(alone["AP"], abs=1e-6)


def test_one_processs_bad_image_stops_both(tmp_path, out):
    image = write_coco(tmp_path) / "train" / "im3.png"
    image.write_bytes(image.read_bytes()[:60])
    result = torchrun("unihead_models", *tiny_training(tmp_path, out, "--device", "cpu"))
    assert result.returncode != 0
    assert f"Error: Cannot read the image {image}" in result.stderr
    assert "Connection closed" not in result.stderr


def test_sigterm_to_both_processes_while_the_first_writes_weights(data, out):
    script = tiny_training(data, out, "--device", "cpu", "--processes", 2, "--epochs", 50)
    with subprocess.Popen(
        [sys.executable, "-m", "unihead_models", *script],
        env=os.environ | ON_THIS_MACHINE | {"MASTER_ADDR": "127.0.0.1"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as first:
        while first.poll() is None and not any(out.glob("*.safetensors*")):
            time.sleep(0.002)
        os.killpg(first.pid, signal.SIGTERM)
        try:
            errors = first.communicate(timeout=60)[1]
        except subprocess.TimeoutExpired:
            os.killpg(first.pid, signal.SIGKILL)
            raise
    assert (errors.count("Stopped"), "Traceback" in errors) == (1, False), errors
    assert first.returncode == 130
    assert (out / "resume.ckpt").exists()
