"""A network's architecture as plain values, so that our checkpoints hold no pickled module."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import msgspec
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from ct_deploy.networks.assembly import Assembly, Head
from ct_deploy.networks.base import Normalisation
from ct_deploy.networks.dla import Dla34, DlaNeck
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.families.csp import CspHead
from ct_deploy.networks.families.densebox import DenseBoxHead
from ct_deploy.networks.families.fcos import FcosHead
from ct_deploy.networks.families.yolov1 import YoloHead
from ct_deploy.networks.hourglass import Hourglass
from ct_deploy.networks.necks import PyramidNeck, TopDownNeck, UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.networks.timm_backbone import TimmBackbone

# Stored checkpoints hold these names, and each part's `arguments` in their order.
PARTS: dict[str, type[nn.Module]] = {
    "resnet": ResNet,
    "dla34": Dla34,
    "hourglass": Hourglass,
    "timm": TimmBackbone,
    "upsampling": UpsamplingNeck,
    "dla": DlaNeck,
    "top-down": TopDownNeck,
    "pyramid": PyramidNeck,
    "none": nn.Identity,
}
HEADS: dict[str, type[Head]] = {
    "centernet": CenterNetHead,
    "csp": CspHead,
    "densebox": DenseBoxHead,
    "fcos": FcosHead,
    "yolov1": YoloHead,
}

Part: TypeAlias = tuple[str, list[Any]]


@dataclass(frozen=True)
class Blueprint:
    backbone: Part
    neck: Part
    channels: int
    head: dict[str, Any]
    normalisation: Normalisation
    head_kind: str = "centernet"

    @staticmethod
    def of(network: Assembly) -> "Blueprint":
        names = {kind: name for name, kind in (*PARTS.items(), *HEADS.items())}
        backbone, neck = (
            (names[type(part)], getattr(part, "arguments", [])) for part in (network.backbone, network.neck)
        )
        head = network.head
        return Blueprint(backbone, neck, network.channels, asdict(head), network.normalisation, names[type(head)])

    def construct(self) -> Assembly:
        """The network as it was before any pruning."""
        backbone, neck = (PARTS[name](*arguments) for name, arguments in (self.backbone, self.neck))
        head = msgspec.convert(self.head, HEADS[self.head_kind])
        return Assembly(backbone, neck, self.channels, head, self.normalisation)


def fit_widths(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give each convolution and batch norm the widths of its weights, ready for them to be loaded."""
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | DeformConv2d | nn.BatchNorm2d):
            continue
        for key, blank in layer.state_dict().items():
            stored = weights.get(f"{name}.{key}")
            if stored is not None and "." not in key and stored.shape != blank.shape and stored.ndim == blank.ndim:
                resized = blank.new_empty((*stored.shape[:2], *blank.shape[2:]))
                setattr(layer, key, nn.Parameter(resized) if isinstance(getattr(layer, key), nn.Parameter) else resized)
        if isinstance(layer, nn.BatchNorm2d):
            layer.num_features = len(layer.weight)
        elif isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels == layer.out_channels:
            layer.groups = layer.in_channels = layer.out_channels = len(layer.weight)
        elif layer.groups == 1:
            first, second = layer.weight.shape[:2]
            transposed = isinstance(layer, nn.ConvTranspose2d)
            layer.in_channels, layer.out_channels = (first, second) if transposed else (second, first)
