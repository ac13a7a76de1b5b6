"""A detector as a backbone, a neck and a head. The head is all that a family brings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ct_deploy.networks.base import Candidates, Maps, Network, Normalisation


@dataclass(frozen=True)
class Head:
    """A family's settings, with the layers that they describe and the decode of those layers' maps."""

    classes: int
    width: int = 64
    """Of the 3x3 layer before each map's 1x1. With 0 there is none."""
    stride: int = 4
    """Canvas pixels per cell, of the finest map."""
    batch_norm: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        """Of each level that the neck gives."""
        return (self.stride,)

    def outputs(self) -> dict[str, int]:
        """The channels of each map. `heatmap` has one for each class."""
        raise NotImplementedError

    def layers(self, channels: int) -> dict[str, nn.Module]:
        """For features of this width. Each output's layers have its name."""
        return {name: self.branch(channels, count) for name, count in self.outputs().items()}

    def maps(self, layers: nn.ModuleDict, body: Callable[[Tensor], Any], images: Tensor) -> Maps:
        features = body(images)
        return {name: branch(features) for name, branch in layers.items()}

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        raise NotImplementedError

    def branch(self, channels: int, outputs: int) -> nn.Module:
        if not self.width:
            return nn.Conv2d(channels, outputs, 1)
        norm = [nn.BatchNorm2d(self.width)] if self.batch_norm else []
        first = nn.Conv2d(channels, self.width, 3, padding=1, bias=not norm)
        return nn.Sequential(first, *norm, nn.ReLU(), nn.Conv2d(self.width, outputs, 1))


class Assembly(Network):
    def __init__(
        self, backbone: nn.Module, neck: nn.Module, channels: int, head: Head, normalisation: Normalisation
    ) -> None:
        super().__init__(normalisation)
        self.backbone, self.neck, self.channels, self.head = backbone, neck, channels, head
        self.heads = nn.ModuleDict(head.layers(channels))

    def forward(self, images: Tensor) -> Maps:
        return self.head.maps(self.heads, lambda planes: self.neck(self.backbone(planes)), images)

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        return self.head.decode(maps, top_k)
