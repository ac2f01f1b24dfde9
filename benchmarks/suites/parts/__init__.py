"""What a detector does after its last layer, against mmdet, torchvision and transformers."""

from collections.abc import Iterator

from benchmarks.harness import Benchmark, Settings, peers


def parts(settings: Settings) -> Iterator[Benchmark]:
    peers.prepare_mmcv()  # mmdet cannot be imported before this.
    from benchmarks.suites.parts import assigners, heads, losses, set_loss

    for kind in (assigners.assigners, losses.losses, heads.heads, set_loss.set_loss):
        yield from kind(settings)
