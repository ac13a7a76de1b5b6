"""What a run's options and its data settle before the first step: scale, network, spec and learning rates."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.networks.centernet import CenterNet
from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.framing import DEFAULT_MAX_AREA, Framing
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import MAX_TOP_K, Spec
from ct_deploy.training.examples import DataSet, Example, Objects
from ct_deploy.training.families import Objective, family_named
from ct_deploy.training.options import TrainOptions
from ct_deploy.training.start import new_network, output_layers, with_classes

_LARGEST_DEFAULT_SIZE = 512
_USUAL_CROP = 320
_LEAST_TOP_K = 100
# As multiples of the learning rate. Sizes are tens of cells, where the other outputs are near 1.
_PRETRAINED_RATE, _SIZE_RATE = 0.5, 5.0


@dataclass(frozen=True)
class Setup:
    network: CenterNet
    spec: Spec
    objective: Objective
    crop: int
    rates: dict[nn.Parameter, float]


def set_up(options: TrainOptions, data: DataSet, reporter: Reporter) -> Setup:
    # The loader's notes are about export's options. Training adapts to whatever it assumes.
    old, old_spec = load_checkpoint(options.start, Hints(config=options.config)) if options.start else (None, None)
    family_name = options.family or (old_spec.family if old_spec else "centernet")
    family = family_named(family_name)
    usual_image = int(np.median([max(example.size) for example in data.training]))
    old_size = max(old_spec.framing.target) if old_spec and old_spec.framing.target else None
    size = options.size or old_size or max(64, min(usual_image, _LARGEST_DEFAULT_SIZE))
    framing = Framing(resize="fit", target=(size, size), max_area=max(DEFAULT_MAX_AREA, (size + 128) ** 2))
    objects = [_as_tested(example, framing) for example in data.training]
    boxes = np.concatenate([one.boxes for one in objects])
    usual_side = float(np.median(boxes[:, 2:] - boxes[:, :2]))

    if old and old_spec:
        network = with_classes(old, old_spec.class_names, data.class_names, usual_side)
        framing = replace(framing, multiple=old_spec.framing.multiple)
        kept = listing([name for name in data.class_names if name in old_spec.class_names]) or "none"
        reporter.note(f"Fine-tuning {options.start}. Classes that it knows by name: {kept}")
    else:
        network = new_network(options, len(data.class_names), usual_side, reporter)
    mean = network.normalisation.mean
    blue, green, red = (min(max(round(level), 0), 255) for level in (mean[::-1] if network.normalisation.rgb else mean))
    framing = replace(framing, pad_colour=(blue, green, red))
    crop = _crop(options, framing, size, boxes)
    width, height = np.max([framing.place(example.size).canvas for example in data.training], axis=0).tolist()
    top_k = min(math.ceil(max(len(one.boxes) for one in objects) / _LEAST_TOP_K) * _LEAST_TOP_K, MAX_TOP_K)
    objective = family(network.head)
    spec = Spec(
        family_name,
        data.class_names,
        framing,
        top_k,
        data.category_ids,
        training_size=(width, height),
        suppression=objective.suppression,
    )

    reporter.note(
        f"{len(objects)} images with {len(boxes)} objects of {len(data.class_names)} classes, scaled to {size} px "
        f"and cropped to {crop}. The usual object's side is {usual_side:.0f} px."
    )
    clashes = sum(map(objective.clashes, objects))
    reporter.note(
        f"{clashes} objects ({clashes / len(boxes):.1%}) share their centre cell with another, so cannot be learned."
        + " A larger --size separates more of them." * (clashes > 0.01 * len(boxes))
    )
    return Setup(network, spec, objective, crop, _rates(network, options, framing.multiple))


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


def _rates(network: CenterNet, options: TrainOptions, side: int) -> dict[nn.Parameter, float]:
    factors = dict.fromkeys(network.parameters(), 1.0)
    factors |= dict.fromkeys(output_layers(network)["size"].parameters(), _SIZE_RATE)
    if options.pretrained:
        factors |= dict.fromkeys(network.backbone.parameters(), _PRETRAINED_RATE)
        for parameter in stem_parameters(network, side):  # they have little to learn, and the dearest gradients
            factors.pop(parameter, None)
    return {parameter: factor * options.learning_rate for parameter, factor in factors.items()}


@torch.no_grad()
def stem_parameters(network: CenterNet, side: int) -> list[nn.Parameter]:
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
