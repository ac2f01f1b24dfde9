"""Whole detectors: prediction, and a training step with its losses and AdamW."""

import copy
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor, nn

from benchmarks.harness import OURS, Benchmark, Contender, Settings, assemblies, runtimes, sizes
from benchmarks.harness.inputs import Shape
from benchmarks.harness.targets import OBJECTS_PER_IMAGE, random_target
from unihead_models import create_model
from unihead_models.detectors.base import Detector
from unihead_models.detectors.factory import FAMILIES
from unihead_models.detectors.rcnn import FasterRCNN
from unihead_models.detectors.tsst import TSST
from unihead_ops._core import examples

# R-CNN samples these losses' regions in order of score, which rounding can change.
UNCHECKED_LOSSES = ("loss_classifier", "loss_box_reg", "loss_mask")
Builders = dict[str, Callable[[], assemblies.Assembly]]


def detectors(settings: Settings) -> Iterator[Benchmark]:
    yield from gfl_unihead(settings)
    yield from tsst(settings)
    if not settings.on_gpu and settings.dtype == torch.float32:
        yield _deployed(settings, "GFL-UniHead", "gfl_unihead_r50")
        yield _deployed(settings, "TSST", "tsst_r50")

    most = settings.pixels * (2 if settings.on_gpu else 1 / 8)
    for family in FAMILIES:
        for draw in sizes.draws(settings, family, share=1 / 4):
            batch, shape = sizes.draw_images(draw, most / 12, most)
            model, case = _small_model(family), sizes.label(batch, shape)
            yield from _detector(settings, case, shape, model.name, model, {}, batch=batch)


def gfl_unihead(settings: Settings) -> Iterator[Benchmark]:
    gfl, plain_head = create_model("gfl_unihead_r50"), create_model("gfl_r50")
    for model in (gfl, plain_head):
        _find_something(model)
    return _standard(settings)("GFL-UniHead", gfl, assemblies.convolution_peers(), plain_head)


def tsst(settings: Settings) -> Iterator[Benchmark]:
    model = create_model("tsst_r50", dropout=0.0)
    return _standard(settings)("TSST", model, assemblies.attention_peers())


def _deployed(settings: Settings, title: str, name: str) -> Benchmark:
    """One prediction, against the runtimes on our own export, and `torch.compile` of eager."""
    height, width = settings.image_size
    image = torch.rand(3, height, width)

    @cache
    def model() -> Detector:
        built = create_model(name).eval()
        if not isinstance(built, TSST):
            _find_something(built)
        return built

    @cache
    def graph() -> bytes:
        from unihead_models.deploy.tracing import Detect, trace

        return trace(Detect(model()), {}, announce=lambda _: None)

    def ours() -> Contender:
        detector = model()
        return Contender(lambda: [_best(detector.detect(image)[1])])

    def exported(module: str, load: Callable[[bytes, runtimes.Feeds], runtimes.Run]) -> Contender:
        import_module(module)  # An absent runtime is not worth an export.
        if (
            module == "openvino"
            and "ONEDNN_MAX_CPU_ISA" in os.environ
            and isinstance(model(), TSST)
        ):
            raise RuntimeError("2026.5 crashes on this graph while only its oneDNN is held back")
        run = load(graph(), {"image": image.numpy()})
        return Contender(lambda: [_best(run()[1])])

    def compiled() -> Contender:
        from torch._inductor import config as inductor_config

        torch.compiler.reset()  # Earlier graphs would count towards the recompile limit.
        # With frozen weights, Inductor folds BatchNorm and packs them for oneDNN.
        detect = torch.compile(copy.deepcopy(model()).detect, dynamic=False)

        def run() -> list[Tensor]:
            with assemblies.eager()(), inductor_config.patch(freezing=True):
                return [_best(detect(image)[1])]

        return Contender(run)

    contenders: dict[str, Callable[[], Contender]] = {
        OURS: ours,
        "ONNX Runtime": partial(exported, "onnxruntime", runtimes.in_onnx_runtime),
        "OpenVINO": partial(exported, "openvino", runtimes.in_openvino),
        **({"compiled": compiled} if settings.compiled else {}),
    }
    case = f"ResNet-50, {height}×{width}"
    return Benchmark(f"{title}, deployed", case, contenders, oracle=OURS, passes=("forward",))


def _best(scores: Tensor) -> Tensor:
    return torch.cat([scores, scores.new_zeros(10)])[:10]


def _standard(settings: Settings) -> Callable[..., Iterator[Benchmark]]:
    height, width = settings.image_size
    return partial(_detector, settings, f"ResNet-50, {height}×{width}", settings.image_size)


def _small_model(family: str) -> Detector:
    if issubclass(FAMILIES[family], TSST):
        return create_model(f"{family}_r18", dropout=0.0)
    model = create_model(f"{family}_unihead_r18")
    _find_something(model)
    return model


def _find_something(model: Detector) -> None:
    """With the initial biases no score passes the threshold, which leaves nothing to compare."""
    if isinstance(model, FasterRCNN):
        nn.init.constant_(model.roi_heads.box_predictor.cls_score.bias[1], 3)
        model.roi_heads.detections_per_img = OBJECTS_PER_IMAGE
    else:
        nn.init.constant_(model.get_parameter("class_predictor.bias"), -2)


def _detector(
    settings: Settings,
    case: str,
    shape: Shape,
    work: str,
    model: Detector,
    peers: Builders,
    plain_head: nn.Module | None = None,
    batch: int | None = None,
) -> Iterator[Benchmark]:
    images = list(torch.rand(settings.inputs(batch).batch, 3, *shape, device=settings.device))
    targets = [
        random_target(shape, OBJECTS_PER_IMAGE, settings.device, model.needs_masks) for _ in images
    ]

    def predict(
        model: nn.Module, build: Callable[[], assemblies.Assembly], is_peer: bool
    ) -> Contender:
        assembly, model = build(), model.to(settings.device).eval()

        def best_scores() -> list[Tensor]:
            with assembly(), settings.autocast():
                detections = model(images)
            return [_best(found["scores"]) for found in detections]

        return Contender(best_scores, is_peer=is_peer)

    def train(
        model: nn.Module, build: Callable[[], assemblies.Assembly], is_peer: bool
    ) -> Contender:
        assembly, model = build(), copy.deepcopy(model).to(settings.device).train()
        # With a rate of zero the work is the same, and every step sees the same weights.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

        def step() -> list[Tensor]:
            torch.manual_seed(settings.seed)  # R-CNN samples its anchors.
            with assembly(), settings.autocast():
                losses = model(images, targets)
            torch.stack(list(losses.values())).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return [torch.stack([losses[n] for n in losses if n not in UNCHECKED_LOSSES]).sum()]

        return Contender(step, is_peer=is_peer)

    builders = {OURS: assemblies.ours, "eager": assemblies.eager, **peers}
    for pass_name, run in (("forward", predict), ("step", train)):
        contenders = {name: partial(run, model, build, True) for name, build in builders.items()}
        if plain_head is not None:
            contenders["plain head"] = partial(run, plain_head, assemblies.ours, False)
        yield Benchmark(
            work,
            case,
            contenders,
            passes=(pass_name,),  # type: ignore[arg-type]
            is_standard=batch is None,
            tolerance=10 * examples.tolerance(settings.dtype),
            can_capture=False,
        )
