"""Reading and writing a video frame by frame, through PyAV."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
from PIL import Image

from unihead_models.data.images import MAX_PIXELS
from unihead_models.errors import UserError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".mts")
# A playlist under one of those names would otherwise make FFmpeg open whatever it lists.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf"}
_TICK = Fraction(1, 90_000)
_USUAL_RATE = Fraction(25)
_MISSING_SECONDS = 1  # More than a last frame lasts.
_BT_601 = 6  # FFmpeg's number for the matrix by which it converts from RGB.


class VideoReader:
    """A file's first video stream."""

    def __init__(self, path: Path, container: Any) -> None:
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise UserError(f"{path} holds no video that FFmpeg can decode.")
        self._path, self._container, self._stream = path, container, container.streams.video[0]
        codec = self._stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels in a frame.")
        self.rate = _fraction(self._stream.guessed_rate) or _USUAL_RATE
        self.pixel_shape = _fraction(self._stream.sample_aspect_ratio) or Fraction(1)
        self.seconds: float | None = None
        if self._stream.duration:
            self.seconds = self._stream.duration * float(self._stream.time_base)
        elif container.duration and len(container.streams) == 1:  # Sound may last longer.
            self.seconds = container.duration / av.time_base
        self.count: int | None = (
            self._stream.frames or round((self.seconds or 0) * self.rate) or None
        )
        self.problem: UserError | None = None  # why `frames` ended early

    def frames(self) -> Iterator[tuple[float, Image.Image]]:
        """Yield each frame upright, with its seconds since the first."""
        start, end, pixel_shape = None, 0.0, self.pixel_shape
        try:
            for frame in self._container.decode(self._stream):
                start = (frame.time or 0.0) if start is None else start
                seconds = end if frame.time is None else frame.time - start
                end = seconds + float(
                    (frame.duration or 0) * _fraction(frame.time_base) or 1 / self.rate
                )
                self.pixel_shape = 1 / pixel_shape if frame.rotation % 180 else pixel_shape
                yield seconds, frame.to_image().rotate(frame.rotation, expand=True)
        except av.FFmpegError as error:
            self.problem = UserError(f"{self._path} is damaged at {end:.1f} s: {error.strerror}.")
            return
        if start is None or end + start + _MISSING_SECONDS < (self.seconds or 0):
            self.problem = UserError(f"{self._path} is cut short: its frames end at {end:.1f} s.")


@contextlib.contextmanager
def reading_video(path: Path) -> Iterator[VideoReader]:
    """Open a video file."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            container = av.open(file, "r", options=_CONTAINERS)
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"Cannot read the video {path}: {error.strerror}.") from error
        yield VideoReader(path, stack.enter_context(container))


class VideoWriter:
    """Writes H.264 in MP4, which every player takes, with the timing of `source`."""

    def __init__(self, file: IO[bytes], source: VideoReader) -> None:
        self._container, self._source = av.open(file, "w", format="mp4"), source
        self._stream: Any = None
        self._tick = -1

    def add(self, seconds: float, image: Image.Image) -> None:
        """Append a frame."""
        width, height = (side + side % 2 for side in image.size)  # H.264 needs even sides.
        even = image.crop((0, 0, width, height))
        if self._stream is None:
            self._stream = self._container.add_stream(
                "h264", self._source.rate, {"preset": "veryfast"}, time_base=_TICK
            )
            codec = self._stream.codec_context
            codec.width, codec.height = even.size
            codec.pix_fmt, codec.colorspace = "yuv420p", _BT_601
            codec.sample_aspect_ratio = self._source.pixel_shape
        frame = av.VideoFrame.from_image(even)
        self._tick = max(self._tick + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Write the frames that the encoder still holds, and the index."""
        if self._stream is not None:
            self._container.mux(self._stream.encode(None))
        self._container.close()


def _fraction(rational: Any) -> Fraction:
    """Convert PyAV's rational, whose type depends on its version. An unknown one gives 0."""
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)
