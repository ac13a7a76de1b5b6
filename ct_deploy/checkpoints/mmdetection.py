"""CenterNet as MMDetection 3 saves it."""

from collections.abc import Mapping
from typing import Any

import torch

from ct_deploy.checkpoints.config_text import parse_config
from ct_deploy.checkpoints.mmdetection_config import Section, read_framing, read_normalisation, read_training_size
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly, shape_of
from ct_deploy.networks.centernet import CenterNet, CenterNetHead
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.networks.resnet import STAGES, ResNet
from ct_deploy.runtime.errors import DeployError

PREFIXES = [
    ("neck.", "neck.deconv_layers."),
    ("heads.heatmap.", "bbox_head.heatmap_head."),
    ("heads.size.", "bbox_head.wh_head."),
    ("heads.offset.", "bbox_head.offset_head."),
]


def recognises(weights: Weights) -> bool:
    return any(key.startswith("bbox_head.heatmap_head.") for key in weights)


def read(container: Mapping[str, Any], weights: Weights) -> Reading:
    meta = Section("", container).section("meta", {})
    if "config" in meta.values and "cfg" not in meta.values:
        raise DeployError("it is from MMDetection 2, and ct-deploy reads version 3. Load and save it with that one.")
    if not isinstance(meta.values.get("cfg"), str):
        raise DeployError("it embeds no MMDetection 3 config (meta['cfg']). Give the checkpoint as training saved it.")
    config = Section("", parse_config(meta.values["cfg"]))
    model = config.section("model")
    model.require(type="CenterNet")
    model.section("bbox_head").require(type="CenterNetHead")
    test = model.section("test_cfg", {})
    window = test.get("local_maximum_kernel", int, 3)
    if window not in range(1, 32, 2):
        raise test.unsupported("local_maximum_kernel")

    with torch.device("meta"):  # no time goes into random weights that are about to be replaced
        backbone = _backbone(model.section("backbone"), weights)
        neck = _neck(model.section("neck"), weights, backbone.channels)
    classes, width = shape_of(weights, "bbox_head.heatmap_head.2.weight")[:2]
    head = CenterNetHead(classes, width, stride=32 >> (len(neck) // 2), peak_window=window)
    network = CenterNet(backbone, neck, neck.channels, head, read_normalisation(config))
    load_strictly(network, weights, PREFIXES)

    names = meta.section("dataset_meta", {}).values
    return Reading(
        network,
        family="centernet",
        description=f"MMDetection CenterNet, ResNet-{model.section('backbone').values['depth']}",
        classes=classes,
        class_names=names.get("classes", names.get("CLASSES")),
        framing=read_framing(config),
        top_k=test.get("topk", int, 100),
        training_size=read_training_size(config),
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
    depth = config.get("depth", int)
    if depth not in STAGES:
        raise config.unsupported("depth")
    return ResNet(
        depth,
        width=shape_of(weights, "backbone.layer1.0.conv1.weight")[0],
        stem_width=shape_of(weights, "backbone.conv1.weight")[0],
        caffe_style=config.get("style", str, "pytorch") == "caffe",
    )


def _neck(config: Section, weights: Weights, channels: int) -> UpsamplingNeck:
    config.require(type="CTResNetNeck")
    if any(".conv_offset." in key for key in weights):
        raise DeployError(
            "its neck uses deformable convolution, which ct-deploy does not read. Train with use_dcn=False."
        )
    stages = len(config.get("num_deconv_filters", list[int]))
    if not 1 <= stages <= 5:
        raise config.unsupported("num_deconv_filters")
    config.require(num_deconv_kernels=(4,) * stages)
    widths = [shape_of(weights, f"neck.deconv_layers.{2 * stage}.conv.weight")[0] for stage in range(stages)]
    return UpsamplingNeck(channels, widths)
