"""The network that training starts from: a new one on a pretrained backbone, or a checkpoint with new classes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ct_deploy.export.tracing import quiet
from ct_deploy.networks.base import Normalisation
from ct_deploy.networks.centernet import CenterNet, CenterNetHead
from ct_deploy.networks.necks import TopDownNeck, UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.networks.timm_backbone import TimmBackbone
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.training.options import TrainOptions

_DEFAULT_WEIGHTS = "resnet18.tv_in1k"  # torchvision's, which MMDetection starts from
_IMAGENET = Normalisation.of_unit((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), rgb=True)
_PRIOR_SCORE = 0.02
_LIGHT_NECK_WIDTH = 64


def new_network(options: TrainOptions, classes: int, usual_side: float, reporter: Reporter) -> CenterNet:
    """`usual_side` is that of the usual object, in canvas pixels."""
    head = CenterNetHead(classes, stride=options.stride or 4)
    weights = (options.backbone or _DEFAULT_WEIGHTS) if options.pretrained else None
    if options.backbone:
        timm_backbone = TimmBackbone(options.backbone.removeprefix("timm/").split(".")[0], head.stride)
        neck = TopDownNeck(timm_backbone.widths, _LIGHT_NECK_WIDTH)
        network = CenterNet(timm_backbone, neck, neck.channels, replace(head, batch_norm=True), _IMAGENET)
    else:
        resnet = ResNet(18)
        upsampling = UpsamplingNeck(resnet.channels, [256, 128, 64][: 5 - int(math.log2(head.stride))])
        network = CenterNet(resnet, upsampling, upsampling.channels, head, _IMAGENET)
        _initialise_body(network)
    _initialise_heads(network, usual_side)
    if weights:
        with reporter.step(f"Loading the pretrained {weights}"):
            _load_pretrained(network, weights.removeprefix("timm/"))
    return network


def output_layers(network: CenterNet) -> dict[str, nn.Conv2d]:
    return {
        name: [layer for layer in head.modules() if isinstance(layer, nn.Conv2d)][-1]
        for name, head in network.heads.items()
    }


def _load_pretrained(network: CenterNet, name: str) -> None:
    import timm

    ours = getattr(network.backbone, "body", network.backbone)
    try:
        with quiet():  # it warns that the classifier's weights are not used
            theirs = timm.create_model(name, pretrained=True, features_only=True)
    except Exception as error:  # the hub's client and timm have many kinds
        raise DeployError(
            f"The pretrained weights of {name} cannot be loaded ({first_line(error)}). "
            "Check the name and the connection to huggingface.co, or use --no-pretrained."
        ) from error
    weights, facts = theirs.state_dict(), theirs.pretrained_cfg
    ours.load_state_dict({key: weights[key] for key in ours.state_dict()})
    network.set_normalisation(Normalisation.of_unit(facts["mean"], facts["std"], rgb=True))  # type: ignore[index, arg-type]


@torch.no_grad()
def _initialise_body(network: CenterNet) -> None:
    """Residual blocks start as the identity, and transposed convolutions as bilinear upsampling."""
    ramp = torch.tensor([0.25, 0.75, 0.75, 0.25])
    for name, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d) and name.endswith(".bn2"):
            layer.weight.zero_()
        elif isinstance(layer, nn.ConvTranspose2d):
            layer.weight += torch.eye(layer.in_channels)[..., None, None] * ramp.outer(ramp)


@torch.no_grad()
def _initialise_heads(network: CenterNet, usual_side: float) -> None:
    """Each starts at the usual answer, which spares the first hundreds of steps."""
    usual = {"heatmap": -math.log(1 / _PRIOR_SCORE - 1), "size": usual_side / network.head.stride, "offset": 0.5}
    for name, layer in output_layers(network).items():
        assert layer.bias is not None
        layer.weight.normal_(std=0.01)
        layer.bias.fill_(usual[name])


def with_classes(old: CenterNet, old_names: Sequence[str], names: Sequence[str], usual_side: float) -> CenterNet:
    """The same network, with one size and offset for all classes. A class that keeps its name keeps its weights."""
    old_last, known = output_layers(old), {name: row for row, name in enumerate(old_names)}
    network = copy.deepcopy(old).requires_grad_()
    network.head = replace(
        old.head, classes=len(names), has_offset=True, size_per_class=False, one_class_per_cell=False
    )
    if "offset" not in network.heads:
        network.heads["offset"] = copy.deepcopy(network.heads["size"])
    for name, layer in output_layers(network).items():
        layer.out_channels = len(names) if name == "heatmap" else 2
        layer.weight = nn.Parameter(torch.empty(layer.out_channels, *layer.weight.shape[1:]))
        layer.bias = nn.Parameter(torch.empty(layer.out_channels))
    _initialise_heads(network, usual_side)
    for name, layer in output_layers(network).items():
        if name == "heatmap":
            rows = {row: known[name] for row, name in enumerate(names) if name in known}
        else:
            rows = {0: 0, 1: 1} if name in old_last and len(old_last[name].weight) == 2 else {}
        for key, tensor in layer.state_dict().items() if rows else ():
            tensor[list(rows)] = old_last[name].state_dict()[key][list(rows.values())]
    return network
