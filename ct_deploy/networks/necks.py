"""Necks, which bring a backbone's features back up to the heads' stride."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn


class UpsamplingNeck(nn.Sequential):
    """For each width, a 3x3 convolution and a transposed one that doubles the map."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        for width in widths:
            self.append(_with_norm(nn.Conv2d(channels, width, 3, padding=1, bias=False), width))
            self.append(_with_norm(nn.ConvTranspose2d(width, width, 4, stride=2, padding=1, bias=False), width))
            channels = width
        self.channels = channels


def _with_norm(conv: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(width), relu=nn.ReLU(inplace=True)))
