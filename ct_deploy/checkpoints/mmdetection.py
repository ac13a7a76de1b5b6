"""CenterNet as MMDetection 2 and 3 save it."""

from collections.abc import Mapping
from typing import Any

import torch

from ct_deploy.checkpoints.config_text import parse_config, read_config
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.mmdetection_config import Section, read_framing, read_normalisation, read_training_size
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly, resnet_for, shape_of, without
from ct_deploy.networks.centernet import CenterNet, CenterNetHead
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.errors import DeployError

HINTS = ("config",)

RENAMES = [
    (r"^neck", "neck.deconv_layers"),
    (r"^heads\.heatmap", "bbox_head.heatmap_head"),
    (r"^heads\.size", "bbox_head.wh_head"),
    (r"^heads\.offset", "bbox_head.offset_head"),
]
# What the model zoo's CenterNet configs say that weights cannot show.
_STOCK = """
model = dict(backbone=dict(), neck=dict(), bbox_head=dict())
data_preprocessor = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True)
test_pipeline = [dict(type="RandomCenterCropPad", mean=[0, 0, 0], test_pad_mode=["logical_or", 31], test_pad_add_pix=1)]
"""


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return any(key.startswith("bbox_head.heatmap_head.") for key in weights)


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    meta = Section("meta", container["meta"] if isinstance(container.get("meta"), Mapping) else {})
    text = next((text for key in ("cfg", "config") if isinstance(text := meta.values.get(key), str)), None)
    config = Section("", read_config(hints.config) if hints.config else parse_config(text or _STOCK))
    weights = without(weights, "ema_")  # version 2's hook swaps before it saves, so these are the raw weights
    model = config.section("model")
    model.require(type="CenterNet")
    model.section("bbox_head").require(type="CenterNetHead")
    test = (model if model.values.get("test_cfg") else config).section("test_cfg", {})  # at the top in early 2.x
    window = test.get("local_maximum_kernel", int, 3)
    if window not in range(1, 32, 2):
        raise test.unsupported("local_maximum_kernel")

    with torch.device("meta"):  # no time goes into random weights that are about to be replaced
        backbone = _backbone(model.section("backbone"), weights)
        neck = _neck(model.section("neck"), weights, backbone.channels)
    classes, width = shape_of(weights, "bbox_head.heatmap_head.2.weight")[:2]
    head = CenterNetHead(classes, width, stride=32 >> (len(neck) // 2), peak_window=window)
    network = CenterNet(backbone, neck, neck.channels, head, read_normalisation(config))
    load_strictly(network, weights, RENAMES)

    names = meta.section("dataset_meta", {}).values
    return Reading(
        network,
        family="centernet",
        description=f"MMDetection CenterNet, ResNet-{backbone.depth}",
        classes=classes,
        class_names=names.get("classes", meta.values.get("CLASSES", names.get("CLASSES"))),
        framing=read_framing(config),
        top_k=test.get("topk", int, 100),
        training_size=read_training_size(config),
        assumed={} if text else {"config": "the stock config: RGB, ImageNet's mean and std, no resize"},
    )


def _backbone(config: Section, weights: Weights) -> ResNet:
    config.require(type="ResNet", strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1), num_stages=4, in_channels=3)
    config.require(deep_stem=False, avg_down=False, dcn=None, plugins=None, conv_cfg=None)
    norm = config.section("norm_cfg", {})
    norm.require(eps=1e-5)
    if norm.kind not in ("", "BN", "BN2d", "SyncBN", "BatchNorm2d", "SyncBatchNorm"):
        raise norm.unsupported("type")
    if config.get("out_indices", list[int], [3])[-1:] != [3]:
        raise config.unsupported("out_indices")
    backbone = resnet_for(weights, RENAMES, caffe_style=config.get("style", str, "pytorch") == "caffe")
    if config.get("depth", int, backbone.depth) != backbone.depth:
        raise DeployError(f"its weights are of a ResNet-{backbone.depth}, and its config is not. Give its own config.")
    return backbone


def _neck(config: Section, weights: Weights, channels: int) -> UpsamplingNeck:
    config.require(type="CTResNetNeck")
    stages = max(1, sum(f"neck.deconv_layers.{2 * stage}.bn.weight" in weights for stage in range(5)))
    config.require(num_deconv_kernels=(4,) * stages)
    widths = [shape_of(weights, f"neck.deconv_layers.{2 * stage}.conv.weight")[0] for stage in range(stages)]
    deformable = "neck.deconv_layers.0.conv.conv_offset.weight" in weights
    return UpsamplingNeck(channels, widths, "deformable" if deformable else "plain")
