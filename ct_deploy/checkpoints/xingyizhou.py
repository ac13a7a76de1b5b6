"""CenterNet as its authors' repository saves it. The file records nothing but the weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ct_deploy.checkpoints.classes import COCO_IDS, VOC_NAMES
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import (
    Renames,
    Weights,
    hourglass_for,
    load_strictly,
    renamed,
    resnet_for,
    shape_of,
    without,
)
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import Normalisation
from ct_deploy.networks.dla import Dla34, DlaNeck
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Framing, size_text

HINTS = ("keep_res",)

COCO_COLOURS = Normalisation.of_unit((0.40789654, 0.44719302, 0.47026115), (0.28863828, 0.27408164, 0.27809835), False)
# ImageNet's numbers for RGB, which upstream applies to BGR.
VOC_COLOURS = Normalisation.of_unit((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), rgb=False)

_OTHER_TASKS = {
    "hps": "pose (multi_pose)",
    "hm_hp": "pose (multi_pose)",
    "dep": "3D (ddd)",
    "hm_t": "extreme points (exdet)",
}
_HEADS = [(r"^heads\.heatmap", "hm"), (r"^heads\.size", "wh"), (r"^heads\.offset", "reg")]
_OFFSETS = (r"\.conv_offset\.", ".conv_offset_mask.")
_DLA = [
    (r"^(backbone\.(base_layer|level[01]))\.conv", r"\1.0"),
    (r"^(backbone\.(base_layer|level[01]))\.bn", r"\1.1"),
    (r"tree1\.downsample\.1", "project.0"),
    (r"tree1\.downsample\.2", "project.1"),
    (r"^backbone", "base"),
    *((rf"^neck\.rounds\.(\d)\.{step}\.(\w+)", rf"dla_up.ida_\1.\2_{step + 1}") for step in range(3)),
    *((rf"^neck\.ending\.{step}\.(\w+)", rf"ida_up.\1_{step + 1}") for step in range(2)),
]
HOURGLASS = [
    (r"^backbone\.from_stem", "inters_.0"),
    (r"^backbone\.from_first", "cnvs_.0"),
    (r"_\.0\.conv", "_.0.0"),
    (r"_\.0\.bn", "_.0.1"),
    (r"^backbone\.between", "inters.0"),
    (r"^backbone\.", ""),
    (r"downsample", "skip"),
    (r"^(heads\.\w+)\.0", r"\1.1.0.conv"),
    (r"^(heads\.\w+)\.2", r"\1.1.1"),
]


def numbered_neck(prefix: str, units: int) -> Renames:
    """For a neck saved as one flat Sequential of convolution, batch norm and ReLU."""
    return [
        (rf"^neck\.{unit}\.{part}\.", f"{prefix}.{3 * unit + step}.")
        for unit in range(units)
        for step, part in enumerate(["conv", "bn"])
    ]


_UNIT = r"((?:proj|node)_\d)"
_RENAMES_OF_THE_BODY: dict[str, Renames] = {
    "res": [(r"^backbone\.", ""), *numbered_neck("deconv_layers", 6)],
    "dla_34": [*_DLA, (rf"{_UNIT}\.bn", r"\1.actf.0")],
    "dlav0_34": [*_DLA, (rf"{_UNIT}\.conv", r"\1.0"), (rf"{_UNIT}\.bn", r"\1.1")],
    "hourglass": HOURGLASS,
}
RENAMES = {name: [*body, *_HEADS, _OFFSETS] for name, body in _RENAMES_OF_THE_BODY.items()}


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return any(key.startswith(("hm.", "hm_t.")) for key in weights)


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    for part in dict.fromkeys(key.split(".")[0] for key in weights):
        if part in _OTHER_TASKS:
            raise DeployError(
                f"it is a CenterNet for {_OTHER_TASKS[part]}, as its head {part!r} shows. "
                "ct-deploy reads box detectors: give a checkpoint of the task ctdet."
            )
    with torch.device("meta"):
        name, backbone, neck, channels = _body(weights)
    renames = RENAMES.get(name, RENAMES["res"])
    # The classifier, two projections that DLA never calls, and the first hourglass's heads.
    unused = r"(hm|wh|reg)\.0\." if name == "hourglass" else r"base\.(fc|level[34]\.project)\."
    weights = without(weights, unused)

    def last_layer(head: str) -> torch.Size:
        bare = renamed(f"heads.{head}.weight", renames)
        return shape_of(weights, bare if bare in weights else renamed(f"heads.{head}.2.weight", renames))

    classes, width = last_layer("heatmap")[:2]
    head = CenterNetHead(
        classes,
        width=0 if "hm.weight" in weights else width,
        has_offset=any(key.startswith("reg.") for key in weights),
        size_per_class=classes > 1 and last_layer("size")[0] == 2 * classes,
    )
    is_voc = classes == len(VOC_NAMES)
    network = Assembly(backbone, neck, channels, head, VOC_COLOURS if is_voc else COCO_COLOURS)
    load_strictly(network, weights, renames)

    if name == "hourglass" and "hm.1.1.weight" in container:
        raise DeployError(
            "it is a bare hourglass state dict, which may be bubbliiiing's, whose hourglass is not read. "
            "If it is xingyizhou's, save it as {'state_dict': weights}; otherwise export the module from Python."
        )
    multiple, canvas = 128 if name == "hourglass" else 32, (384, 384) if is_voc else (512, 512)
    data_set = "Pascal VOC" if is_voc else "COCO"
    names = VOC_NAMES if is_voc else tuple(COCO_IDS) if classes == len(COCO_IDS) else None
    assumed = {"mean": f"the mean and std of {data_set}", "rgb": "BGR order"}
    assumed |= {"classes": f"the class names of {data_set}"} if names else {}
    if hints.keep_res:
        framing = Framing(multiple, always_pad=True)
    else:
        framing = Framing(multiple, "warp", canvas, canvas=canvas)
        assumed |= {"size": f"a canvas of {size_text(canvas)}", "keep_res": "that images are scaled to the canvas"}
    return Reading(network, "centernet", f"xingyizhou/CenterNet {name}", framing, 100, canvas, names, assumed=assumed)


def _body(weights: Weights) -> tuple[str, nn.Module, nn.Module, int]:
    """The architecture's name, its backbone and neck, and the heads' input width."""
    parts = {key.split(".")[0] for key in weights}
    if "kps" in parts:
        hourglass = hourglass_for(weights, HOURGLASS)
        return "hourglass", hourglass, nn.Identity(), hourglass.channels
    if "dla_up" in parts:
        dla, deformable = Dla34(shape_of(weights, "base.base_layer.0.weight")[0]), "ida_up" in parts
        return "dla_34" if deformable else "dlav0_34", dla, DlaNeck(dla.widths, deformable), dla.widths[0]
    if "conv1" not in parts:
        raise DeployError(
            "it has CenterNet's heads on a backbone that is not upstream's. "
            "Export your own module from Python: see docs/checkpoints.md."
        )
    deformable = "deconv_layers.0.conv_offset_mask.weight" in weights
    resnet = resnet_for(weights, RENAMES["res"])
    widths = [
        shape_of(weights, f"deconv_layers.{index}.weight")[1] for index in ((3, 9, 15) if deformable else (0, 3, 6))
    ]
    neck = UpsamplingNeck(resnet.channels, widths, "deformable with bias" if deformable else None)
    return f"{'resdcn' if deformable else 'res'}_{resnet.depth}", resnet, neck, neck.channels
