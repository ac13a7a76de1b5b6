"""Necks, which bring a backbone's features back up to the heads' stride."""

from collections.abc import Callable, Sequence

from torch import nn

from ct_deploy.networks.blocks import normed


def plain_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


class UpsamplingNeck(nn.Sequential):
    """For each width, a 3x3 convolution that `conv` makes, if any, and a transposed one that doubles the map."""

    def __init__(
        self, channels: int, widths: Sequence[int], conv: Callable[[int, int], nn.Module] | None = plain_conv
    ) -> None:
        super().__init__()
        for width in widths:
            if conv is not None:
                self.append(normed(conv(channels, width)))
            self.append(normed(nn.ConvTranspose2d(width if conv else channels, width, 4, 2, padding=1, bias=False)))
            channels = width
        self.channels = channels
