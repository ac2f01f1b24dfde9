import json
import tracemalloc

import av
import numpy as np
import pytest
import torch

from tests.models.samples import CLASSES, picture, write_video
from unihead_models.deploy.annotate import annotate_files
from unihead_models.deploy.controls import Controls
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import ModelCard


class RedFinder(Detector):
    def __init__(self, frames=float("inf")):
        super().__init__(torch.nn.Linear(1, 1), num_classes=2)
        self.left = [frames]

    def forward(self, images):
        self.left[0] -= len(images)
        if self.left[0] < 0:
            raise KeyboardInterrupt
        corners = [(image[0] > 0.45).nonzero().flip(1).aminmax(dim=0) for image in images]
        rest = {"scores": torch.tensor([0.6]), "labels": torch.tensor([0])}
        return [
            {"boxes": torch.cat([low, high + 1])[None].float(), **rest} for low, high in corners
        ]


def clip(path, count, size=(64, 48), **more):
    images = [picture([(0, [2 * (n % 20), 20, 2 * (n % 20) + 16, 40])], size) for n in range(count)]
    return write_video(path, images, **more)


def annotate(inputs, out, model=None):
    model = ModelCard("red", CLASSES, (48, 64)).attach(model or RedFinder())
    annotate_files(model, inputs, out, Controls(0.3))


def read(video):
    with av.open(str(video)) as container:
        frames = list(container.decode(video=0))
    lines = video.with_name(f"{video.name}.jsonl").read_text().splitlines()
    assert len(lines) == len(frames)
    return frames, list(map(json.loads, lines))


def test_each_frame_keeps_its_time_and_gets_its_own_detections(tmp_path):
    times = [0, 100, 150, 700, 800]
    annotate([clip(tmp_path / "a.mkv", 5, size=(65, 49), times=times)], tmp_path / "out")
    frames, records = read(tmp_path / "out" / "a.mkv.mp4")
    assert [round(1000 * frame.time) for frame in frames] == times
    assert [(r["frame"], round(1000 * r["seconds"])) for r in records] == list(enumerate(times))
    boxes = [record["detections"][0]["box"] for record in records]
    np.testing.assert_allclose(boxes, [[2 * n, 20, 2 * n + 16, 40] for n in range(5)], atol=1.5)
    assert np.asarray(frames[0].to_image())[10:19, :18, 1].mean() > 100  # The caption.
    (record,) = json.loads((tmp_path / "out" / "detections.json").read_text())
    assert (record["width"], record["height"], record["frames"]) == (65, 49, 5)


def test_a_phones_video_is_turned_upright(tmp_path):
    annotate([clip(tmp_path / "a.mp4", 1, rotation=-90)], tmp_path / "out")
    (frame,), (record,) = read(tmp_path / "out" / "a.mp4")
    assert (frame.width, frame.height) == (48, 64)
    np.testing.assert_allclose(record["detections"][0]["box"], [8, 0, 28, 16], atol=1.5)


def test_only_our_own_video_is_replaced(tmp_path):
    video, out = clip(tmp_path / "a.mp4", 2), tmp_path / "out"
    for _ in range(2):
        annotate([video], out)
    clip(out / "a.mp4", 1)
    for folder in (out, tmp_path):
        with pytest.raises(UserError, match="would overwrite the video"):
            annotate([video], folder)


def test_bad_and_skipped_files_are_named_and_the_rest_is_done(capsys, tmp_path):
    (folder := tmp_path / "in").mkdir()
    whole = clip(folder / "whole.mkv", 60).read_bytes()
    (folder / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    (folder / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mkv\n")
    (folder / "photo.heic").touch()
    with pytest.raises(UserError, match="2 of 3 files"):
        annotate([folder], tmp_path / "out")
    notes = capsys.readouterr().err
    assert all(text in notes for text in ("photo.heic", "list.mp4", "cut.mkv is"))
    cut, whole = (len(read(tmp_path / "out" / f"{n}.mkv.mp4")[0]) for n in ("cut", "whole"))
    assert 0 < cut < whole == 60


def test_a_stopped_call_keeps_the_frames_so_far(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        annotate([clip(tmp_path / "a.mp4", 40)], tmp_path / "out", RedFinder(frames=32))
    assert len(read(tmp_path / "out" / "a.mp4")[0]) == 32


def test_memory_is_flat(tmp_path):
    def peak(frames):
        video = clip(tmp_path / f"{frames}.mp4", frames)
        tracemalloc.start()
        annotate([video], tmp_path / "out")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(200) < peak(40) + 160 * 1000  # A frame has 9,216 bytes.
