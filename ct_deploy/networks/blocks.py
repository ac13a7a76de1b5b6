"""The units that backbones, necks and heads are made of."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import DeformConv2d


class DeformableConv(DeformConv2d):  # type: ignore[misc]
    """DCNv2, 3x3. A plain convolution gives each tap's (y, x) offset in its first 18 channels, then 9 mask logits."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)
        self.conv_offset = nn.Conv2d(inputs, 27, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        steering = self.conv_offset(features)
        return deform(self, features, steering[:, :18], steering[:, 18:].sigmoid())


def deform(layer: DeformConv2d, features: Tensor, offsets: Tensor, mask: Tensor | None = None) -> Tensor:
    """Run a 3x3 layer. torchvision's operator has no ONNX form of its own."""
    if not torch.onnx.is_in_onnx_export():
        return DeformConv2d.forward(layer, features, offsets, mask)
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return torch.onnx.ops.symbolic(
        "::DeformConv",
        (features, layer.weight, offsets, bias, *([] if mask is None else [mask])),
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]},
        dtype=features.dtype,
        shape=(features.shape[0], layer.out_channels, *features.shape[2:]),
    )


def normed(conv: nn.Module, relu: bool = True) -> nn.Sequential:
    """`conv`, `bn` and perhaps `relu`."""
    layers = OrderedDict[str, nn.Module](conv=conv, bn=nn.BatchNorm2d(conv.out_channels))  # type: ignore[arg-type]
    if relu:
        layers["relu"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


def conv_norm(inputs: int, outputs: int, side: int, stride: int = 1, relu: bool = True) -> nn.Sequential:
    return normed(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), relu)


def projection(inputs: int, outputs: int, stride: int) -> nn.Sequential | None:
    """A residual block's shortcut, where the input cannot be added as it is."""
    if stride == 1 and inputs == outputs:
        return None
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


def residual(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return BasicBlock(inputs, outputs, stride, projection(inputs, outputs, stride))
