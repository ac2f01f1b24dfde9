"""timm's ResNet, with the freezing and the Caffe variant of the released checkpoints."""

from timm.models.resnet import Bottleneck

from unihead_models.backbones.base import Backbone, Freezing
from unihead_models.parts.inputs import Normalization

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
