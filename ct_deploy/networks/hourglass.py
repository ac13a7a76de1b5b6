"""Hourglass-104: two stacked hourglasses."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from ct_deploy.networks.blocks import conv_norm, residual

MOST_LEVELS = 5


class Level(nn.Module):
    """One level, with all those inside it. The last of `widths` is the core's."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        width, inner = widths[:2]
        self.up1 = nn.Sequential(residual(width, width), residual(width, width))
        self.low1 = nn.Sequential(residual(width, inner, stride=2), residual(inner, inner))
        self.low2 = Level(widths[1:]) if widths[2:] else nn.Sequential(*(residual(inner, inner) for _ in range(4)))
        self.low3 = nn.Sequential(residual(inner, inner), residual(inner, width))

    def forward(self, features: Tensor) -> Tensor:
        return self.up1(features) + functional.interpolate(self.low3(self.low2(self.low1(features))), scale_factor=2)


class Hourglass(nn.Module):
    """Gives the second stack's features, at stride 4. The canvas must be a multiple of 128."""

    def __init__(self, stem_width: int, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.arguments = [stem_width, widths, channels]
        width, self.channels = widths[0], channels
        self.pre = nn.Sequential(conv_norm(3, stem_width, 7, stride=2), residual(stem_width, width, stride=2))
        self.kps = nn.ModuleList(Level(widths) for _ in range(2))
        self.cnvs = nn.ModuleList(conv_norm(width, channels, 3) for _ in range(2))
        self.from_stem, self.from_first = (conv_norm(inputs, width, 1, relu=False) for inputs in (width, channels))
        self.between = residual(width, width)

    def forward(self, images: Tensor) -> Tensor:
        stem = self.pre(images)
        first = self.cnvs[0](self.kps[0](stem))
        return self.cnvs[1](self.kps[1](self.between((self.from_stem(stem) + self.from_first(first)).relu())))
