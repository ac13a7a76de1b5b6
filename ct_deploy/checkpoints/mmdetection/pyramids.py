"""FCOS, FoveaBox and FSAF: a ResNet, a feature pyramid, and two towers."""

from dataclasses import replace

import torch

from ct_deploy.checkpoints.mmdetection.model import count, decode_settings, read_resnet, read_suppression
from ct_deploy.checkpoints.mmdetection.pipeline import read_normalisation, read_top_left_framing
from ct_deploy.checkpoints.mmdetection.section import Section
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly, renamed, shape_of, without
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.families.fcos import FcosHead
from ct_deploy.networks.necks import PyramidNeck
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import MAX_TOP_K
from ct_deploy.runtime.suppression import Share

STOCK = None
RENAMES = [
    (r"^neck\.laterals\.(\d)", r"neck.lateral_convs.\1.conv"),
    (r"^neck\.smoothers\.(\d)", r"neck.fpn_convs.\1.conv"),
    (r"^neck\.coarser", "neck.fpn_convs.3.conv"),
    (r"^neck\.coarsest", "neck.fpn_convs.4.conv"),
    (r"(_tower\.\d+)\.0", r"\1.conv"),
    (r"(_tower\.\d+)\.1", r"\1.gn"),
    (r"^heads\.class_tower", "bbox_head.cls_convs"),
    (r"^heads\.box_tower", "bbox_head.reg_convs"),
    (r"^heads\.heatmap", "bbox_head.conv_cls"),
    (r"^heads\.distances", "bbox_head.conv_reg"),
    (r"^heads\.centerness", "bbox_head.conv_centerness"),
]
PREFIXES = ("conv", "retina", "fcos", "fovea")
_STRIDES = (8, 16, 32, 64, 128)


def read(config: Section, weights: Weights) -> Reading:
    model, settings = config.section("model"), decode_settings(config)
    section = model.section("bbox_head")
    if section.kind not in _VARIANTS:
        raise section.unsupported("type")
    name, kind, adapt = _VARIANTS[section.kind]
    model.require(type=kind)
    section.require(strides=_STRIDES, dcn_on_last_conv=False, with_deform=False, conv_cfg=None)
    section.section("loss_cls", {}).require(use_sigmoid=True)
    if settings.get("min_bbox_size", float, 0) > 0:
        raise settings.unsupported("min_bbox_size")

    # FSAF's last layers have RetinaNet's names, and early files have the family's in place of "conv".
    prefix = next((prefix for prefix in PREFIXES if f"bbox_head.{prefix}_cls.weight" in weights), "conv")
    renames = [*RENAMES, (r"^bbox_head\.conv_", f"bbox_head.{prefix}_")]
    classes, width = shape_of(weights, renamed("heads.heatmap.weight", renames))[:2]
    head = FcosHead(
        classes,
        width,
        depth=sum(f"bbox_head.cls_convs.{layer}.conv.weight" in weights for layer in range(16)),
        groups=_groups(section, width) if "bbox_head.cls_convs.0.gn.weight" in weights else 0,
        tower_bias="bbox_head.cls_convs.0.conv.bias" in weights,
        centerness=None,
        joint_score=False,
        per_level=count(settings, "nms_pre", -1, MAX_TOP_K),
    )
    head, weights = adapt(head, section, weights)
    floor = settings.get("score_thr", Share, 0.0)
    suppression = replace(read_suppression(settings), clip_inset=1 if name == "FoveaBox" else 0)
    if head.centerness or suppression.sigma:  # they lower scores after the floor, so the graph must apply it
        head, floor = replace(head, min_class_score=floor), 0
    with torch.device("meta"):
        backbone = read_resnet(model.section("backbone"), weights, levels=3)
        neck = _neck(model.section("neck"), weights, backbone.widths)
        network = Assembly(backbone, neck, neck.channels, head, read_normalisation(config))
    load_strictly(network, weights, renames)
    framing = read_top_left_framing(config, network.normalisation)
    return Reading(
        network,
        family=name.lower(),
        description=f"{name}, ResNet-{backbone.depth}",
        framing=framing,
        top_k=min(len(_STRIDES) * head.per_level, MAX_TOP_K),
        training_size=framing.target,
        suppression=replace(suppression, min_score=max(suppression.min_score, floor)),
    )


def _fcos(head: FcosHead, config: Section, weights: Weights) -> tuple[FcosHead, Weights]:
    scales = [weights.get(f"bbox_head.scales.{level}.scale", torch.empty(0)) for level in range(len(_STRIDES))]
    if not all(scale.numel() == 1 and scale.isfinite() for scale in scales):
        raise DeployError("it lacks a number in bbox_head.scales for each level. Give the complete checkpoint.")
    in_strides = config.get("norm_on_bbox", bool, False)
    return replace(
        head,
        centerness="box_tower" if config.get("centerness_on_reg", bool, False) else "class_tower",
        exponential=not in_strides,
        gains=tuple(map(float, scales)),
        units=() if in_strides else (1.0,) * len(_STRIDES),
    ), without(weights, r"bbox_head\.scales\.[0-4]\.scale$")


def _foveabox(head: FcosHead, config: Section, weights: Weights) -> tuple[FcosHead, Weights]:
    edges = config.get("base_edge_list", tuple[float, float, float, float, float], (16, 32, 64, 128, 256))
    return replace(head, units=edges), weights


def _fsaf(head: FcosHead, config: Section, weights: Weights) -> tuple[FcosHead, Weights]:
    """Its one anchor is the cell, and its distances are to the top, bottom, left and right."""
    anchors, coder = config.section("anchor_generator"), config.section("bbox_coder")
    anchors.require(type="AnchorGenerator", strides=_STRIDES, ratios=(1.0,), scales_per_octave=1, octave_base_scale=1)
    anchors.require(center_offset=0, centers=None, base_sizes=None, scales=None)
    coder.require(type="TBLRBBoxCoder", clip_border=True)
    reordered = {
        key: tensor[[2, 0, 3, 1]]
        for key, tensor in weights.items()
        if key.startswith("bbox_head.retina_reg.") and tensor.shape[:1] == (4,)
    }
    units = tuple(coder.get("normalizer", float, 4.0) * stride for stride in _STRIDES)
    return replace(head, exponential=False, units=units, point=0.0), weights | reordered


_VARIANTS = {
    "FCOSHead": ("FCOS", "FCOS", _fcos),
    "FoveaHead": ("FoveaBox", "FOVEA", _foveabox),
    "FSAFHead": ("FSAF", "FSAF", _fsaf),
}


def _groups(head: Section, width: int) -> int:
    norm = head.section("norm_cfg", {})
    norm.require(type="GN", eps=1e-5)
    if (groups := norm.get("num_groups", int, 32)) < 1 or width % groups:
        raise norm.unsupported("num_groups")
    return groups


def _neck(config: Section, weights: Weights, widths: list[int]) -> PyramidNeck:
    config.require(type="FPN", num_outs=len(_STRIDES), conv_cfg=None, norm_cfg=None, act_cfg=None)
    config.section("upsample_cfg", {}).require(mode="nearest")
    source = config.values.get("add_extra_convs")
    if source is True:
        source = "on_input" if config.get("extra_convs_on_inputs", bool, True) else "on_output"
    if source not in ("on_input", "on_output"):
        raise config.unsupported("add_extra_convs")
    channels = shape_of(weights, "neck.lateral_convs.0.conv.weight")[0]
    return PyramidNeck(widths, channels, source == "on_input", config.get("relu_before_extra_convs", bool, False))
