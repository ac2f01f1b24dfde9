"""timm's ResNet, with the freezing and the Caffe variant of the released checkpoints."""

from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from unihead_models.backbones.base import Backbone, Freezing
from unihead_models.backbones.folding import ConvNorm, Folded, new_maps, window_count
from unihead_models.parts.inputs import Normalization
from unihead_models.parts.recognition import is_frozen_norm, is_unbiased_conv, may_fuse
from unihead_ops._core.torch_private import layers_of
from unihead_ops.nn._recognition import is_stock

CPU_WEIGHTS_PER_OUTPUT = 2.0  # A stage with more weights than this is faster unfolded.
_STEM = "conv1", "bn1", "act1"
_STEPS = _STEM, ("conv2", "bn2", "act2"), ("conv3", "bn3", "act3")
_CAFFE_INPUT = Normalization(
    mean=(103.53 / 255, 116.28 / 255, 123.675 / 255), std=(1 / 255,) * 3, bgr=True
)


class ResNet(Backbone):
    """ResNet and ResNeXt, in torchvision's layout."""

    size_multiple = 1

    def freeze(self, freezing: Freezing) -> None:
        super().freeze(freezing)
        if freezing.early_stages:
            # Nothing up to here then needs a gradient, so autograd keeps none of its activations.
            for stage in (self.body.conv1, self.body.bn1, self.body.layer1):
                stage.requires_grad_(False)

    def make_caffe_style(self) -> None:
        """Moves each bottleneck's stride to its first convolution, and takes BGR in 0 to 255."""
        self.normalization = _CAFFE_INPUT
        for block in self.body.modules():
            if isinstance(block, Bottleneck):
                block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """Folds frozen BatchNorm wherever the stem or a stage is as timm builds it.

        Each stage is folded by itself, so that DDP can send its gradients while it computes the
        next stage's.
        """
        body, layers = self.body, layers_of(self.body)
        is_plain = is_stock(body, FeatureListNet) and not body.grad_checkpointing
        if not (is_plain and may_fuse(pixels)):
            return super().feature_maps(pixels)
        x, maps, names = pixels, [], [*layers]
        if tuple(names[:3]) == _STEM and (stem := _step(layers, _STEM)):
            folded = Folded([stem], x)
            x, names = folded(stem, x), names[3:]
            if folded.overwrites and names[:1] == ["maxpool"] and _is_plain_pool(layers["maxpool"]):
                x, names = _max_pool(layers["maxpool"], x), names[1:]
        for name in names:
            blocks = _blocks(layers[name])
            x = _run_stage(blocks, x) if blocks and _repays_folding(blocks, x) else layers[name](x)
            if name in body.return_layers:
                maps.append(x)
        return maps


class _Block(NamedTuple):
    branch: list[ConvNorm]
    shortcut: list[ConvNorm]  # empty for the identity


def _is_plain_pool(layer: Any) -> bool:
    return is_stock(layer, nn.MaxPool2d) and not (layer.ceil_mode or layer.return_indices)


def _max_pool(pool: Any, x: Tensor) -> Tensor:
    """Into recycled memory. PyTorch always finds the indices, which are twice the result's size."""
    shape = *x.shape[:2], *(window_count(pool, size, axis) for axis, size in enumerate(x.shape[2:]))
    window = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    buffers = {"out": new_maps(x, shape), "indices": new_maps(x, shape, torch.int64)}
    return torch.ops.aten.max_pool2d_with_indices.out(x, *window, **buffers)[0]


def _repays_folding(blocks: list[_Block], x: Tensor) -> bool:
    """Folding trades passes over the maps for one over the weights, which a CPU can feel."""
    if not x.is_cpu:
        return True
    convs = [pair.conv for block in blocks for pair in chain(*block)]
    cells = x.numel() / x.shape[1] / max(prod(conv.stride) for conv in convs)
    outputs = cells * sum(conv.out_channels for conv in convs)
    return sum(conv.weight.numel() for conv in convs) <= CPU_WEIGHTS_PER_OUTPUT * outputs


def _run_stage(blocks: list[_Block], x: Tensor) -> Tensor:
    folded = Folded([pair for block in blocks for pair in chain(*block)], x)
    if folded.overwrites and not blocks[0].shortcut:
        x = x.clone()  # Each block writes over its input, and this one is the caller's.
    for (*inner, last), projection in blocks:
        shortcut = folded(projection[0], x, relu=False) if projection else x
        for pair in inner:
            x = folded(pair, x)
        x = folded(last, x, add_to=shortcut)
    return x


def _blocks(stage: Any) -> list[_Block] | None:
    if not is_stock(stage, nn.Sequential):
        return None
    blocks = [block for block in map(_block, stage) if block]
    epsilons = {pair.norm.eps for block in blocks for pair in chain(*block)}
    return blocks if len(blocks) == len(stage) and len(epsilons) == 1 else None


def _block(block: Any) -> _Block | None:
    if not (is_stock(block, Bottleneck) or is_stock(block, BasicBlock)):
        return None
    layers, steps = layers_of(block), _STEPS[: 3 if isinstance(block, Bottleneck) else 2]
    has_extras = "se" in layers or "drop_path" in layers  # Otherwise they are None.
    if has_extras or not all(is_stock(layers.get(x), nn.Identity) for x in ("drop_block", "aa")):
        return None
    branch = [pair for names in steps if (pair := _step(layers, names))]
    if len(branch) < len(steps):
        return None
    if (downsample := layers.get("downsample")) is None:
        return _Block(branch, [])
    if is_stock(downsample, nn.Sequential) and len(downsample) == 2:
        pair = _pair(*downsample)
        return _Block(branch, [pair]) if pair else None
    return None


def _step(layers: dict[str, Any], names: tuple[str, str, str]) -> ConvNorm | None:
    conv, norm, activation = map(layers.get, names)
    return _pair(conv, norm) if is_stock(activation, nn.ReLU) else None


def _pair(conv: Any, norm: Any) -> ConvNorm | None:
    return ConvNorm(conv, norm) if is_unbiased_conv(conv) and is_frozen_norm(norm) else None
