"""`unihead predict`: images and videos in, annotated copies and JSON out."""

import json
import signal
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import IO

from PIL import Image
from rich.progress import Progress

from unihead_models.common.files import writing
from unihead_models.common.locking import exclusive_use
from unihead_models.common.signals import handling
from unihead_models.common.terminal import counted, printable, progress_bar, say
from unihead_models.data.images import read_image
from unihead_models.deploy.controls import Controls
from unihead_models.deploy.detections import Detections
from unihead_models.deploy.inference import predict_each
from unihead_models.deploy.inputs import copy_paths, input_files, is_video
from unihead_models.deploy.predictions import DetectionsFile, frames_path, save_picture, seal_video
from unihead_models.deploy.video import VideoReader, VideoWriter, reading_video
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import card_of


def annotate_files(model: Detector, inputs: Sequence[Path], out: Path, controls: Controls) -> None:
    """Detect objects in files and folders. A bad file is reported once the rest are done."""
    controls.limit(model)  # An unknown class fails before anything is written.
    copies = copy_paths(input_files(inputs, out), out)
    with exclusive_use(out), handling(signal.SIGTERM, signal.default_int_handler):
        job = _Annotation(model, controls, DetectionsFile(out), progress_bar())
        try:
            with job.progress:
                for file in job.progress.track(copies, description="Detecting"):
                    (job.video if is_video(file) else job.image)(file, copies[file])
        finally:
            job.finish()
    if failures := job.counts["failures"]:
        kind = "file" if any(map(is_video, copies)) else "image"
        raise UserError(f"{failures:,} of {counted(len(copies), kind)} could not be read.")


class _Annotation:
    def __init__(
        self, model: Detector, controls: Controls, results: DetectionsFile, progress: Progress
    ) -> None:
        self._model, self._controls, self._results = model, controls, results
        self.progress = progress
        self.counts: Counter[str] = Counter()

    def image(self, file: Path, copy: Path) -> None:
        try:
            image = read_image(file, pixel_range=card_of(self._model).pixel_range)
        except UserError as error:
            return self._fail(f"Skipped: {error}")
        (found,) = predict_each(self._model, [image], self._controls)
        self._count(found, "image")
        size = {"width": image.width, "height": image.height}
        self._results.add({"file": str(file), **size, "detections": found.to_json()})
        save_picture(found.draw(), copy)

    def video(self, file: Path, copy: Path) -> None:
        """Annotate a video. If it is damaged, or the user stops it, the frames so far are kept."""
        with ExitStack() as stack:
            try:
                source = stack.enter_context(reading_video(file))
            except UserError as error:
                return self._fail(f"Skipped: {error}")
            frames = self._detect_frames(source)
            if not (first := list(islice(frames, 1))):
                return self._fail(f"Skipped: {source.problem}")
            stop = None
            with writing(copy) as video, writing(frames_path(copy)) as lines:
                before = self.counts["video frame"]
                with closing(VideoWriter(video, source)) as writer:
                    try:
                        self._write_frames(chain(first, frames), writer, lines, file, source.count)
                    except KeyboardInterrupt as interrupt:
                        stop = interrupt
                seal_video(video)
        width, height = first[0][1].draw().size
        record = {"file": str(file), "width": width, "height": height}
        record["frames"] = self.counts["video frame"] - before
        self._results.add(record | {"frame_detections": str(frames_path(copy))})
        say(f"Wrote {copy}, and each frame's detections to {frames_path(copy)}.")
        if stop:
            raise stop
        if source.problem:
            self._fail(f"{source.problem} The frames before that are annotated.")

    def finish(self) -> None:
        self._results.write()
        counts = self.counts
        seen = [counted(counts[kind], kind) for kind in ("image", "video frame") if counts[kind]]
        where = " and ".join(seen) or "0 images"
        say(f"Found {counted(counts['objects'], 'object')} in {where}. Wrote {self._results.path}.")
        if earlier := len(self._results.earlier):
            say(f"It also keeps the records of {counted(earlier, 'file')} from earlier calls.")
        if counts["full"]:
            say(f"Images that may hold more objects: {counts['full']:,}. Raise --max-detections.")

    def _detect_frames(self, source: VideoReader) -> Iterator[tuple[float, Detections]]:
        times: deque[float] = deque()  # of the frames that wait in a batch

        def images() -> Iterator[Image.Image]:
            for seconds, image in source.frames():
                times.append(seconds)
                yield image

        for found in predict_each(self._model, images(), self._controls):
            yield times.popleft(), found

    def _write_frames(
        self,
        frames: Iterator[tuple[float, Detections]],
        writer: VideoWriter,
        lines: IO[bytes],
        file: Path,
        total: int | None,
    ) -> None:
        bar = self.progress.add_task(printable(file.name), total=total)
        for number, (seconds, found) in enumerate(frames):
            writer.add(seconds, found.draw())
            record = {"frame": number, "seconds": round(seconds, 3), "detections": found.to_json()}
            lines.write(f"{json.dumps(record)}\n".encode())
            self._count(found, "video frame")
            self.progress.advance(bar)
        self.progress.remove_task(bar)

    def _count(self, found: Detections, kind: str) -> None:
        self.counts.update({kind: 1, "objects": len(found), "full": int(found.is_cut_short)})

    def _fail(self, line: str) -> None:
        say(line)
        self.counts["failures"] += 1
