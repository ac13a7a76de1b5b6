"""Necks, which bring a backbone's features to the heads' strides."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from ct_deploy.networks.blocks import DeformableConv, conv_norm, normed

_CONVOLUTIONS: dict[str, Callable[[int, int], nn.Module]] = {
    "plain": partial(nn.Conv2d, kernel_size=3, padding=1, bias=False),
    "deformable": partial(DeformableConv, bias=False),
    "deformable with bias": partial(DeformableConv, bias=True),
}


class UpsamplingNeck(nn.Sequential):
    """For each width, a 3x3 convolution of the kind `conv`, if any, and a transposed one that doubles the map."""

    def __init__(self, channels: int, widths: Sequence[int], conv: str | None = "plain") -> None:
        super().__init__()
        self.arguments = [channels, widths, conv]
        for width in widths:
            if conv is not None:
                self.append(normed(_CONVOLUTIONS[conv](channels, width)))
            self.append(normed(nn.ConvTranspose2d(width if conv else channels, width, 4, 2, padding=1, bias=False)))
            channels = width
        self.channels = channels


class TopDownNeck(nn.Module):
    """From the deepest level up: double the map, add the next level, and smooth the sum."""

    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.arguments, self.channels = [widths, channels], channels
        self.laterals = nn.ModuleList(conv_norm(width, channels, 1, relu=False) for width in reversed(widths))
        self.smoothers = nn.ModuleList(conv_norm(channels, channels, 3) for _ in widths[1:])

    def forward(self, levels: list[Tensor]) -> Tensor:
        features, *shallower = (lateral(level) for lateral, level in zip(self.laterals, levels[::-1], strict=True))
        for smooth, level in zip(self.smoothers, shallower, strict=True):
            features = smooth(level + functional.interpolate(features, scale_factor=2))
        return features


class PyramidNeck(nn.Module):
    """A feature pyramid: each level with those above it added in, and then two coarser ones."""

    def __init__(self, widths: Sequence[int], channels: int, from_backbone: bool = False, relu: bool = True) -> None:
        """The first coarser level reads the backbone's last or the pyramid's. `relu` comes before the second."""
        super().__init__()
        self.arguments, self.channels = [widths, channels, from_backbone, relu], channels
        self.from_backbone, self.between = from_backbone, nn.ReLU() if relu else nn.Identity()
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.smoothers = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in widths)
        self.coarser = nn.Conv2d(widths[-1] if from_backbone else channels, channels, 3, 2, padding=1)
        self.coarsest = nn.Conv2d(channels, channels, 3, 2, padding=1)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        sums = [lateral(level) for lateral, level in zip(self.laterals, levels, strict=True)]
        for index in reversed(range(len(sums) - 1)):
            sums[index] = sums[index] + functional.interpolate(sums[index + 1], scale_factor=2)
        pyramid = [smooth(level) for smooth, level in zip(self.smoothers, sums, strict=True)]
        coarser = self.coarser(levels[-1] if self.from_backbone else pyramid[-1])
        return [*pyramid, coarser, self.coarsest(self.between(coarser))]
