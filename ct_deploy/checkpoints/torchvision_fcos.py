"""torchvision's FCOS: a bare state dict."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ct_deploy.checkpoints.classes import COCO_IDS
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly, resnet_for, shape_of
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import IMAGENET
from ct_deploy.networks.families.fcos import FcosHead
from ct_deploy.networks.necks import PyramidNeck
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.spec import MAX_TOP_K
from ct_deploy.runtime.suppression import Suppression

HINTS = ("min_score",)

_DEPTH = 4
RENAMES = [
    (r"^backbone", "backbone.body"),
    (r"^neck\.laterals\.(\d)", r"backbone.fpn.inner_blocks.\1.0"),
    (r"^neck\.smoothers\.(\d)", r"backbone.fpn.layer_blocks.\1.0"),
    (r"^neck\.coarser", "backbone.fpn.extra_blocks.p6"),
    (r"^neck\.coarsest", "backbone.fpn.extra_blocks.p7"),
    *((rf"_tower\.{layer}\.{part}", f"_tower.conv.{3 * layer + part}") for layer in range(_DEPTH) for part in (0, 1)),
    (r"^heads\.class_tower", "head.classification_head"),
    (r"^heads\.box_tower", "head.regression_head"),
    (r"^heads\.heatmap", "head.classification_head.cls_logits"),
    (r"^heads\.distances", "head.regression_head.bbox_reg"),
    (r"^heads\.centerness", "head.regression_head.bbox_ctrness"),
]
_TARGET = (1333, 800)
# Its label is COCO's category id itself, so the ids that COCO skips have channels too.
_COCO_CHANNELS = {label: f"unused_{label}" for label in range(91)} | {label: name for name, label in COCO_IDS.items()}


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return "head.regression_head.bbox_ctrness.weight" in weights


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    classes, width = shape_of(weights, "head.classification_head.cls_logits.weight")[:2]
    # Before 0.13 the pyramid's layers stood alone, with no Sequential round each.
    bare = "backbone.fpn.inner_blocks.0.weight" in weights
    renames = [*RENAMES, *[(r"(_blocks\.\d)\.0", r"\1")] * bare]
    head = FcosHead(
        classes, width, depth=_DEPTH, groups=math.gcd(32, width), exponential=False, point=0.0, spread_points=True
    )
    with torch.device("meta"):
        backbone = resnet_for(weights, renames, levels=3)
        neck = PyramidNeck(backbone.widths, width)
        network = Assembly(backbone, neck, width, head, IMAGENET)
    load_strictly(network, weights, renames)
    is_coco = classes == len(_COCO_CHANNELS)
    return Reading(
        network,
        family="fcos",
        description=f"torchvision FCOS, ResNet-{backbone.depth}",
        class_names=tuple(_COCO_CHANNELS.values()) if is_coco else None,
        category_ids=tuple(range(classes)) if is_coco and not hints.classes else None,
        framing=Framing(resize="fit", target=_TARGET, pad_colour=IMAGENET.mean_colour, centred=False, round_down=True),
        top_k=MAX_TOP_K,
        training_size=_TARGET,
        suppression=Suppression(0.6, 0.2 if hints.min_score is None else hints.min_score, most=100, clip_inset=0),
        assumed={
            "size": "that images are fitted into 1333x800",
            "mean": "the mean and std of ImageNet",
            "min_score": "that scores under 0.2 are dropped",
            **({"classes": "the class names of COCO"} if is_coco else {}),
        },
    )
