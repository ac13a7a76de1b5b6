"""A narrow, seeded checkpoint of each family, as its framework saves it.

The weights' names come from the product's own tables. That they are upstream's is for the conformance cases to show.
"""

from dataclasses import replace

import torch
from torch import nn

from ct_deploy.checkpoints import extremenet, native
from ct_deploy.checkpoints.mmdetection import corners, pyramids
from ct_deploy.checkpoints.weights import renamed
from ct_deploy.checkpoints.xingyizhou import COCO_COLOURS
from ct_deploy.measure.probes import probe_image
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import IMAGENET
from ct_deploy.networks.families.centripetalnet import CentripetalHead
from ct_deploy.networks.families.cornernet import CornerHead
from ct_deploy.networks.families.extremenet import ExtremeHead
from ct_deploy.networks.families.fcos import FcosHead
from ct_deploy.networks.hourglass import Hourglass
from ct_deploy.networks.necks import PyramidNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.spec import Spec
from ct_deploy.training.families import FAMILIES
from ct_deploy.training.start import output_layers

CLASSES = 2
SCALES = (0.8, 0.9, 1.0, 1.1, 1.2)
PREPROCESSOR = {"mean": IMAGENET.mean, "std": IMAGENET.std, "bgr_to_rgb": True}


@torch.no_grad()
def settle(network, last_layers, usual):
    """Give each output the mean and the spread that `usual` has for its name, on a probe picture."""
    images = network.normalise(torch.from_numpy(probe_image((256, 256))[None]))
    for name, layer in network.named_modules():
        layer.momentum = 1.0
        if name.endswith("bn2"):
            layer.weight.fill_(0.2)  # as in trained networks, where an error does not grow with depth
    network.train()(images.expand(2, -1, -1, -1) + torch.randn(2, 1, 256, 256) * 0.2)
    maps = network.eval()(images)
    for name, layer in last_layers.items():
        dense = maps.get(name, maps.get(f"{name}_0"))
        mean, spread = next(value for part, value in usual.items() if part in name)
        gain = spread / dense.std(dim=(0, 2, 3))
        layer.weight *= gain.view(-1, 1, 1, 1)
        layer.bias.copy_((layer.bias - dense.mean(dim=(0, 2, 3))) * gain + torch.tensor(mean))
    return network


def saved_by_mmdetection(state, model, steps):
    config = {"model": model, "test_pipeline": [{"type": "LoadImageFromFile"}, *steps]}
    return {"state_dict": state, "meta": {"cfg": "\n".join(f"{name} = {value!r}" for name, value in config.items())}}


def pyramid(kind):
    is_fcos = kind == "FCOS"
    head = FcosHead(CLASSES, 16, depth=2, groups=4 * is_fcos, centerness="class_tower" if is_fcos else None)
    backbone = ResNet(18, 8, 8, levels=3)
    network = Assembly(backbone, PyramidNeck(backbone.widths, 16, not is_fcos, is_fcos), 16, head, IMAGENET)
    distances = {"FCOS": (3.0, 0.3), "FOVEA": (0.0, 0.3), "FSAF": (0.5, 0.1)}[kind]
    settle(network, output_layers(network), {"heatmap": (-4.0, 1.5), "distances": distances, "centerness": (1.0, 1)})
    renames = [*pyramids.RENAMES, *[(r"\.conv_(cls|reg)\.", r".retina_\1.")] * (kind == "FSAF")]
    state = {renamed(key, renames): value for key, value in network.state_dict().items()}
    state |= {f"bbox_head.scales.{level}.scale": torch.tensor(scale) for level, scale in enumerate(SCALES) if is_fcos}
    heads = {
        "FCOS": {"type": "FCOSHead", "norm_cfg": {"type": "GN", "num_groups": 4}},
        "FOVEA": {"type": "FoveaHead"},
        "FSAF": {"type": "FSAFHead", "anchor_generator": {"ratios": [1.0]}, "bbox_coder": {"normalizer": 4.0}},
    }
    model = {
        "type": kind,
        "data_preprocessor": PREPROCESSOR | {"pad_size_divisor": 32},
        "backbone": {},
        "neck": {"add_extra_convs": "on_output" if is_fcos else "on_input", "relu_before_extra_convs": is_fcos},
        "bbox_head": heads[kind],
        "test_cfg": {"nms_pre": 40, "score_thr": 0.05, "nms": {"type": "nms", "iou_threshold": 0.5}},
    }
    return saved_by_mmdetection(state, model, [{"type": "Resize", "scale": (200, 120), "keep_ratio": True}])


def on_an_hourglass(head, normalisation, usual, renames):
    network = Assembly(Hourglass(8, [8, 8], 8), nn.Identity(), 8, head, normalisation)
    branches = {name: branch for name, branch in network.heads.items() if "pool" not in name}
    last = {name: getattr(branch, "shift", branch)[-1] for name, branch in branches.items()}
    return {renamed(key, renames): value for key, value in settle(network, last, usual).state_dict().items()}


def corner(kind, head):
    usual = {"heatmap": (-4.0, 1.5), "offset": (0.5, 0.1), "embedding": (0.0, 0.5), "shift": (2.0, 0.2)}
    model = {
        "type": "CornerNet",
        "data_preprocessor": PREPROCESSOR,
        "backbone": {"type": "HourglassNet"},
        "bbox_head": {"type": kind},
        "test_cfg": {"corner_topk": 60, "nms": {"type": "soft_nms", "method": "gaussian"}},
    }
    pad = {"type": "RandomCenterCropPad", "mean": IMAGENET.mean, "to_rgb": True, "test_pad_mode": ["logical_or", 127]}
    state = on_an_hourglass(head(CLASSES, 8, pool_width=8), IMAGENET, usual, corners.RENAMES)
    return saved_by_mmdetection(state, model, [pad])


def extreme():
    usual = {"_heatmap": (-3.5, 0.7), "heatmap": (-2.5, 1), "offset": (0.5, 0.1)}
    return on_an_hourglass(ExtremeHead(CLASSES, 8), COCO_COLOURS, usual, extremenet.RENAMES)


def ours(name, path):
    family = FAMILIES[name]
    head = replace(family.new_head, classes=CLASSES, batch_norm=True)
    backbone = ResNet(18, 8, 8, levels=(32 // head.stride).bit_length())
    network = Assembly(backbone, family.neck(backbone.widths), head.width, head, IMAGENET)
    usual = {output: (mean, 0.05) for output, mean in family(head).usual_outputs(40).items()}
    usual |= {"heatmap": (0.5, 0.2), "confidence": (0.3, 0.2)} if name == "yolov1" else {"heatmap": (-4.0, 1.5)}
    spec = Spec(name, ("a", "b"), Framing(resize="fit", target=(160, 160)), 60, suppression=family.suppression)
    native.write(settle(network, output_layers(network), usual), spec, path)


THEIRS = {
    "fcos": lambda: pyramid("FCOS"),
    "foveabox": lambda: pyramid("FOVEA"),
    "fsaf": lambda: pyramid("FSAF"),
    "cornernet": lambda: corner("CornerHead", CornerHead),
    "centripetalnet": lambda: corner("CentripetalHead", CentripetalHead),
    "extremenet": extreme,
}
OURS = ("centernet", "csp", "densebox", "yolov1")


def write_checkpoint(family, path):
    torch.manual_seed(0)
    if family in THEIRS:
        torch.save(THEIRS[family](), path)
    else:
        ours(family, path)
    return path
