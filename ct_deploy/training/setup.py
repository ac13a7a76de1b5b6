"""What a run's options and its data settle before the first step: scale, network, spec and learning rates."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.framing import DEFAULT_MAX_AREA, Framing
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import MAX_TOP_K, Spec
from ct_deploy.training.examples import DataSet, Example, Objects
from ct_deploy.training.families import FAMILIES, Family, family_named
from ct_deploy.training.families.objective import Objective
from ct_deploy.training.options import TrainOptions
from ct_deploy.training.start import fits, new_network, output_layers, with_classes

_LARGEST_DEFAULT_SIZE = 512
_USUAL_CROP = 320
_LEAST_TOP_K = 100
_PRETRAINED_RATE, _FROZEN_NORM_RATE, _FASTER_RATE = 0.5, 0.1, 5.0  # as multiples of the learning rate


@dataclass(frozen=True)
class Setup:
    network: Assembly
    spec: Spec
    objective: Objective[Any]
    crop: int
    rates: dict[nn.Parameter, float]


def set_up(options: TrainOptions, data: DataSet, reporter: Reporter) -> Setup:
    # The loader's notes are about export's options. Training adapts to whatever it assumes.
    old, old_spec = load_checkpoint(options.start, Hints(config=options.config)) if options.start else (None, None)
    family_name, family = _family(options.family, old, old_spec)
    usual_image = int(np.median([max(example.size) for example in data.training]))
    old_size = max(old_spec.framing.target) if old_spec and old_spec.framing.target else None
    size = options.size or old_size or max(64, min(usual_image, _LARGEST_DEFAULT_SIZE))
    framing = Framing(resize="fit", target=(size, size), max_area=max(DEFAULT_MAX_AREA, (size + 128) ** 2))
    objects = [_as_tested(example, framing) for example in data.training]
    boxes = np.concatenate([one.boxes for one in objects])
    usual_side = float(np.median(boxes[:, 2:] - boxes[:, :2]))

    if old and old_spec:
        network = with_classes(old, family, old_spec.class_names, data.class_names, usual_side)
        framing = replace(framing, multiple=old_spec.framing.multiple)
        known = old_spec.class_names if type(network.head) is type(old.head) else ()
        kept = listing([name for name in data.class_names if name in known]) or "none"
        reporter.note(f"Fine-tuning {options.start}. Classes that it knows by name: {kept}")
    else:
        network = new_network(options, family, len(data.class_names), usual_side, reporter)
    framing = replace(framing, pad_colour=network.normalisation.mean_colour)
    crop = _crop(options, framing, size, boxes)
    width, height = np.max([framing.place(example.size).canvas for example in data.training], axis=0).tolist()
    most = math.ceil(max(len(one.boxes) for one in objects) / _LEAST_TOP_K) * _LEAST_TOP_K
    objective = family(network.head)
    spec = Spec(
        family_name,
        data.class_names,
        framing,
        min(most * family.candidates_per_object, MAX_TOP_K),
        data.category_ids,
        training_size=(width, height),
        suppression=family.suppression and replace(family.suppression, most=most),
    )

    reporter.note(
        f"{len(objects)} images with {len(boxes)} objects of {len(data.class_names)} classes, scaled to {size} px "
        f"and cropped to {crop}. The usual object's side is {usual_side:.0f} px."
    )
    clashes = sum(map(objective.clashes, objects))
    reporter.note(
        f"{clashes} objects ({clashes / len(boxes):.1%}) {family.clash}, so cannot be learned."
        + " A larger --size separates more of them." * (clashes > 0.01 * len(boxes))
    )
    return Setup(network, spec, objective, crop, _rates(network, family, options, framing.multiple))


def _family(asked: str | None, old: Assembly | None, old_spec: Spec | None) -> tuple[str, Family]:
    """By default the checkpoint's own if it can be trained, or else the first that fits its body."""
    fitting = [name for name, family in FAMILIES.items() if old is None or fits(family, old)]
    name = asked or (old_spec.family if old_spec and old_spec.family in fitting else fitting[0])
    family = family_named(name)
    if name not in fitting:
        raise DeployError(f"The head of {name} does not fit this checkpoint's neck. Choose from: {', '.join(fitting)}.")
    return name, family


def _crop(options: TrainOptions, framing: Framing, size: int, boxes: NDArray[np.float32]) -> int:
    """By default it holds nearly every object whole, or the network would never see their true size."""
    large_object = int(np.percentile((boxes[:, 2:] - boxes[:, :2]).max(axis=1), 95))
    crop = options.crop or framing.padded((min(size, max(_USUAL_CROP, size * 5 // 8, large_object)), 1))[0]
    if crop % framing.multiple:
        raise DeployError(f"--crop must be a multiple of {framing.multiple}. Give {framing.padded((crop, 1))[0]}.")
    if options.batch == 1 and crop == framing.multiple:
        raise DeployError("Batch norm has one number to learn from. Give a larger --batch or --crop.")
    return crop


def _as_tested(example: Example, framing: Framing) -> Objects:
    """Its objects, without crowds, on the canvas."""
    placement, objects = framing.place(example.size), example.objects[~example.objects.ignored]
    factor = np.divide(placement.scaled, placement.image).tolist()
    return replace(objects, boxes=objects.boxes * (factor * 2) + placement.corner * 2)


def _rates(network: Assembly, family: Family, options: TrainOptions, side: int) -> dict[nn.Parameter, float]:
    factors = dict.fromkeys(network.parameters(), 1.0)
    for name in family.faster_outputs:
        factors |= dict.fromkeys(output_layers(network)[name].parameters(), _FASTER_RATE)
    if options.pretrained:
        rate = _FROZEN_NORM_RATE if has_frozen_norms(network) else _PRETRAINED_RATE
        factors |= dict.fromkeys(network.backbone.parameters(), rate)
        for parameter in stem_parameters(network, side):  # they have little to learn, and the dearest gradients
            factors.pop(parameter, None)
    return {parameter: factor * options.learning_rate for parameter, factor in factors.items()}


def has_frozen_norms(network: Assembly) -> bool:
    """Frameworks never update the statistics of a ResNet under a pyramid, and Detectron's weights hold no real ones."""
    return isinstance(network.backbone, ResNet) and len(network.head.strides) > 1


@torch.no_grad()
def stem_parameters(network: Assembly, side: int) -> list[nn.Parameter]:
    """Those of the layers that write maps at stride 1 or 2."""
    found: list[nn.Parameter] = []

    def look(layer: nn.Module, _: object, result: object) -> None:
        if isinstance(result, Tensor) and result.shape[-1] >= side // 2:
            found.extend(layer.parameters(recurse=False))

    layers = [layer for layer in network.backbone.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(look) for layer in layers]
    network.eval().backbone(torch.zeros(1, 3, side, side))
    for hook in hooks:
        hook.remove()
    return found
