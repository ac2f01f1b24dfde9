"""Each kind of module that `accelerate` swaps, against itself before."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torchvision
from torch import nn
from transformers.models.d_fine import modeling_d_fine
from transformers.models.deformable_detr import modeling_deformable_detr
from transformers.models.mask2former import modeling_mask2former
from transformers.models.rt_detr import modeling_rt_detr
from transformers.models.rt_detr_v2 import modeling_rt_detr_v2

from benchmarks.harness import OURS, Benchmark, Settings, layers, peers, sizes
from benchmarks.harness.inputs import Arguments
from benchmarks.suites.modules.cases import Attention, Convolution
from unihead_ops import accelerate

peers.prepare_mmcv()
import mmcv.ops  # noqa: E402

BEFORE = "before"


def convolutions(settings: Settings) -> Iterator[Benchmark]:
    for work, kind, count, share in (
        ("torchvision DeformConv2d", torchvision.ops.DeformConv2d, 3, 1),
        ("mmcv DeformConv2d", mmcv.ops.DeformConv2d, 2, 1 / 2),
        ("mmcv DeformConv2dPack", mmcv.ops.DeformConv2dPack, 1, 1 / 2),
        ("mmcv ModulatedDeformConv2d", mmcv.ops.ModulatedDeformConv2d, 3, 1 / 2),
        ("mmcv ModulatedDeformConv2dPack", mmcv.ops.ModulatedDeformConv2dPack, 1, 1 / 2),
    ):
        for draw in sizes.draws(settings, work, share):
            case = Convolution(draw, settings)
            yield from _race(settings, work, case.label, case.build(kind), case.tensors[:count])


def attentions(settings: Settings) -> Iterator[Benchmark]:
    for work, prepare, is_decoder in (
        ("mmcv attention", _mmcv, False),
        ("Deformable DETR attention", _deformable_detr, False),
        ("Mask2Former attention", _mask2former, False),
        ("RT-DETR attention", _rt_detr, True),
        ("RT-DETRv2 attention", _rt_detr_v2, True),
        ("D-FINE attention", _d_fine, True),
    ):
        for draw in sizes.draws(settings, work):
            case = Attention(draw, settings, is_decoder)
            yield from _race(settings, work, case.label, *prepare(case))


def _race(
    settings: Settings,
    work: str,
    case: str,
    module: nn.Module,
    arguments: Sequence[Any] | Arguments,
) -> Iterator[Benchmark]:
    contender = partial(layers.contender, settings, arguments)
    contenders = {
        OURS: lambda: contender(accelerate(copy.deepcopy(module))),
        BEFORE: lambda: contender(module),
    }
    benchmark = Benchmark(f"accelerate, {work}", case, contenders, BEFORE, is_standard=False)
    return layers.in_both_modes(settings, module, benchmark)


def _mmcv(case: Attention) -> tuple[nn.Module, Arguments]:
    counts = case.width, case.heads, case.levels, case.points
    kind = mmcv.ops.MultiScaleDeformableAttention
    return case.build(kind, *counts, dropout=0.0, batch_first=True), {
        "query": case.query,
        "value": case.value,
        "reference_points": case.references,
        "spatial_shapes": case.table,
        "level_start_index": case.starts,
    }


def _deformable_detr(case: Attention) -> tuple[nn.Module, Arguments]:
    kind = modeling_deformable_detr.DeformableDetrMultiscaleDeformableAttention
    return case.build(kind, _config(case), case.heads, case.points), _keywords(case)


def _mask2former(case: Attention) -> tuple[nn.Module, Arguments]:
    kind = modeling_mask2former.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention
    keywords = _keywords(case)
    del keywords["spatial_shapes"]
    return case.build(kind, case.width, case.heads, case.levels, case.points), keywords


def _rt_detr(case: Attention) -> tuple[nn.Module, Arguments]:
    kind = modeling_rt_detr.RTDetrMultiscaleDeformableAttention
    return case.build(kind, _config(case), case.heads, case.points), _keywords(case)


def _rt_detr_v2(case: Attention) -> tuple[nn.Module, Arguments]:
    kind = modeling_rt_detr_v2.RTDetrV2MultiscaleDeformableAttention
    return case.build(kind, _config(case)), _keywords(case, one_reference=True)


def _d_fine(case: Attention) -> tuple[nn.Module, Arguments]:
    kind = modeling_d_fine.DFineMultiscaleDeformableAttention
    return case.build(kind, _config(case)), _keywords(case, one_reference=True)


def _config(case: Attention) -> SimpleNamespace:
    """What the attention layers of transformers read from their model's configuration."""
    return SimpleNamespace(
        d_model=case.width,
        num_feature_levels=case.levels,
        decoder_n_levels=case.levels,
        decoder_attention_heads=case.heads,
        decoder_n_points=case.points,
        decoder_offset_scale=0.5,
        decoder_method="default",
        disable_custom_kernels=False,
    )


def _keywords(case: Attention, one_reference: bool = False) -> Arguments:
    return {
        "hidden_states": case.query,
        "encoder_hidden_states": case.value,
        "reference_points": case.references[:, :, :1] if one_reference else case.references,
        "spatial_shapes": case.table,
        "spatial_shapes_list": case.shapes,
    }
