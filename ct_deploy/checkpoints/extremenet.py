"""ExtremeNet as its authors' repository saves it: a bare state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ct_deploy.checkpoints.classes import COCO_IDS
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.reading import NO_MIRROR, Reading
from ct_deploy.checkpoints.weights import Weights, hourglass_for, load_strictly, shape_of, without
from ct_deploy.checkpoints.xingyizhou import COCO_COLOURS, HOURGLASS
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.families.extremenet import ExtremeHead
from ct_deploy.networks.keypoints import MULTIPLE
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.suppression import Suppression

HINTS = ()

RENAMES = [
    *HOURGLASS,
    (r"^heads\.heatmap", "ct_heats"),
    (r"^heads\.(\w)[a-z]+_heatmap", r"\1_heats"),
    (r"^heads\.(\w)[a-z]+_offset", r"\1_regrs"),
]
SUPPRESSION = Suppression(min_score=0.001, sigma=0.5, most=100, clip_inset=0, inclusive=True, halve_ghosts=True)


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return any(key.startswith("t_heats.") for key in weights)


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    weights = without(weights, r"\w+_(heats|regrs)\.0\.")  # the first hourglass's heads
    classes, width = shape_of(weights, "ct_heats.1.1.weight")[:2]
    with torch.device("meta"):
        backbone = hourglass_for(weights, RENAMES)
        network = Assembly(backbone, nn.Identity(), backbone.channels, ExtremeHead(classes, width), COCO_COLOURS)
    load_strictly(network, weights, RENAMES)
    names = tuple(COCO_IDS) if classes == len(COCO_IDS) else None
    return Reading(
        network,
        family="extremenet",
        description="xingyizhou/ExtremeNet",
        class_names=names,
        framing=Framing(MULTIPLE, always_pad=True),
        top_k=1000,
        training_size=(512, 512),
        suppression=SUPPRESSION,
        assumed={"mean": "the mean and std of COCO"} | ({"classes": "the class names of COCO"} if names else {}),
        notes=[NO_MIRROR],
    )
