"""CenterNet on ResNet-50 as bubbliiiing/centernet-pytorch saves it: a bare state dict."""

from collections.abc import Mapping
from typing import Any

import torch

from ct_deploy.checkpoints.classes import VOC_NAMES
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly, resnet_for, shape_of
from ct_deploy.checkpoints.xingyizhou import COCO_COLOURS, numbered_neck
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.suppression import Suppression

HINTS = ("min_score",)

RENAMES = [
    (r"^backbone\.conv1", "backbone.0"),
    (r"^backbone\.bn1", "backbone.1"),
    *((rf"^backbone\.layer{stage}", f"backbone.{stage + 3}") for stage in range(1, 5)),
    *numbered_neck("decoder.deconv_layers", 3),
    (r"^heads\.heatmap", "head.cls_head"),
    (r"^heads\.size", "head.wh_head"),
    (r"^heads\.offset", "head.reg_head"),
]
_CANVAS = (512, 512)
_TOP_K = 500  # upstream has no limit but its threshold


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return all(any(key.startswith(part) for key in weights) for part in ("head.cls_head.", "decoder.deconv_layers."))


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    with torch.device("meta"):
        backbone = resnet_for(weights, RENAMES, caffe_style=True, ceil_pool=True)
        widths = [shape_of(weights, f"decoder.deconv_layers.{index}.weight")[1] for index in (0, 3, 6)]
        neck = UpsamplingNeck(backbone.channels, widths, conv=None)
    classes, width = shape_of(weights, "head.cls_head.3.weight")[:2]
    head = CenterNetHead(classes, width, batch_norm=True, one_class_per_cell=True)
    network = Assembly(backbone, neck, neck.channels, head, COCO_COLOURS)
    load_strictly(network, weights, RENAMES)
    names = VOC_NAMES if classes == len(VOC_NAMES) else None
    return Reading(
        network,
        family="centernet",
        description=f"bubbliiiing/centernet-pytorch, ResNet-{backbone.depth}",
        class_names=names,
        framing=Framing(resize="stretch", target=_CANVAS, canvas=_CANVAS, resampler="pillow-bicubic"),
        top_k=_TOP_K,
        training_size=_CANVAS,
        suppression=Suppression(iou=0.3, min_score=0.3 if hints.min_score is None else hints.min_score),
        assumed={
            "size": "that images are stretched to 512x512",
            "mean": "the mean and std of COCO",
            "rgb": "BGR order",
            "min_score": "that scores under 0.3 are dropped",
            **({"classes": "the class names of Pascal VOC"} if names else {}),
        },
    )
