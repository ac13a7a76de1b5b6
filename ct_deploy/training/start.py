"""The network that training starts from: a new one on a pretrained backbone, or a checkpoint with new classes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ct_deploy.export.tracing import quiet
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import IMAGENET, Normalisation
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.networks.timm_backbone import TimmBackbone
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.training.families import Family
from ct_deploy.training.families.objective import RESNET_WEIGHTS
from ct_deploy.training.options import TrainOptions


def new_network(options: TrainOptions, family: Family, classes: int, usual_side: float, reporter: Reporter) -> Assembly:
    """`usual_side` is that of the usual object, in canvas pixels."""
    head = replace(family.new_head, classes=classes, stride=options.stride or family.new_head.stride)
    if name := options.backbone or family.backbone:
        backbone = TimmBackbone(name.removeprefix("timm/").split(".")[0], head.stride)
        network = Assembly(backbone, family.neck(backbone.widths), head.width, replace(head, batch_norm=True), IMAGENET)
    else:
        resnet = ResNet(18)
        upsampling = UpsamplingNeck(resnet.channels, [256, 128, 64][: 5 - int(math.log2(head.stride))])
        network = Assembly(resnet, upsampling, upsampling.channels, head, IMAGENET)
        _initialise_body(network)
    _initialise_outputs(network, family, usual_side)
    if options.pretrained:
        with reporter.step(f"Loading the pretrained {name or RESNET_WEIGHTS}"):
            _load_pretrained(network, (name or RESNET_WEIGHTS).removeprefix("timm/"))
    return network


def output_layers(network: Assembly) -> dict[str, nn.Conv2d]:
    return {
        name: [layer for layer in network.heads[name].modules() if isinstance(layer, nn.Conv2d)][-1]
        for name in network.head.outputs()
    }


def _load_pretrained(network: Assembly, name: str) -> None:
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
def _initialise_body(network: Assembly) -> None:
    """Residual blocks start as the identity, and transposed convolutions as bilinear upsampling."""
    ramp = torch.tensor([0.25, 0.75, 0.75, 0.25])
    for name, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d) and name.endswith(".bn2"):
            layer.weight.zero_()
        elif isinstance(layer, nn.ConvTranspose2d):
            layer.weight += torch.eye(layer.in_channels)[..., None, None] * ramp.outer(ramp)


@torch.no_grad()
def _initialise_outputs(network: Assembly, family: Family, usual_side: float) -> None:
    usual = family(network.head).usual_outputs(usual_side)
    for name, layer in output_layers(network).items():
        layer.out_channels = network.head.outputs()[name]
        layer.weight = nn.Parameter(torch.empty(layer.out_channels, *layer.weight.shape[1:]).normal_(std=0.01))
        layer.bias = nn.Parameter(torch.zeros(layer.out_channels) + torch.tensor(usual[name]))


def fits(family: Family, network: Assembly) -> bool:
    """Whether the family's head reads what the network's neck gives: one map, or a pyramid."""
    return replace(family.new_head, stride=network.head.stride).strides == network.head.strides


def with_classes(
    old: Assembly, family: Family, old_names: Sequence[str], names: Sequence[str], usual_side: float
) -> Assembly:
    """The same body. If the head is the family's, it stays too, and a class that keeps its name keeps its weights."""
    same_head = type(old.head) is type(family.new_head)
    if same_head:
        head = family(old.head).for_fine_tuning(len(names))
    else:
        head = replace(family.new_head, classes=len(names), stride=old.head.stride, batch_norm=True)
    network = Assembly(old.backbone, old.neck, old.channels, head, old.normalisation).requires_grad_()
    if same_head:
        network.heads.update(dict(copy.deepcopy(old.heads).requires_grad_().items()))
    _initialise_outputs(network, family, usual_side)
    known = {name: row for row, name in enumerate(old_names)}
    for name, theirs in output_layers(old).items() if same_head else ():
        ours = output_layers(network)[name]
        if name == "heatmap":
            rows = {row: known[name] for row, name in enumerate(names) if name in known}
        else:
            rows = {row: row for row in range(len(ours.weight)) if len(ours.weight) == len(theirs.weight)}
        for key, tensor in ours.state_dict().items() if rows else ():
            tensor[list(rows)] = theirs.state_dict()[key][list(rows.values())]
    return network
