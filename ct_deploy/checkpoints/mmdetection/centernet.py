"""CenterNet: a ResNet, upsampling stages, and three heads."""

import torch

from ct_deploy.checkpoints.mmdetection.model import decode_settings, peak_window, read_resnet
from ct_deploy.checkpoints.mmdetection.pipeline import read_centred_framing, read_normalisation, read_training_size
from ct_deploy.checkpoints.mmdetection.section import Section
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly, shape_of
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.necks import UpsamplingNeck

RENAMES = [
    (r"^neck", "neck.deconv_layers"),
    (r"^heads\.heatmap", "bbox_head.heatmap_head"),
    (r"^heads\.size", "bbox_head.wh_head"),
    (r"^heads\.offset", "bbox_head.offset_head"),
]
# What the model zoo's CenterNet configs say that weights cannot show.
STOCK = """
model = dict(backbone=dict(), neck=dict(), bbox_head=dict())
data_preprocessor = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True)
test_pipeline = [dict(type="RandomCenterCropPad", mean=[0, 0, 0], test_pad_mode=["logical_or", 31], test_pad_add_pix=1)]
"""


def read(config: Section, weights: Weights) -> Reading:
    model, settings = config.section("model"), decode_settings(config)
    model.require(type="CenterNet")
    model.section("bbox_head").require(type="CenterNetHead")
    with torch.device("meta"):  # no time goes into random weights that are about to be replaced
        backbone = read_resnet(model.section("backbone"), weights)
        neck = _neck(model.section("neck"), weights, backbone.channels)
    classes, width = shape_of(weights, "bbox_head.heatmap_head.2.weight")[:2]
    head = CenterNetHead(classes, width, stride=32 >> (len(neck) // 2), peak_window=peak_window(settings))
    network = Assembly(backbone, neck, neck.channels, head, read_normalisation(config))
    load_strictly(network, weights, RENAMES)
    return Reading(
        network,
        family="centernet",
        description=f"CenterNet, ResNet-{backbone.depth}",
        framing=read_centred_framing(config),
        top_k=settings.get("topk", int, 100),
        training_size=read_training_size(config),
    )


def _neck(config: Section, weights: Weights, channels: int) -> UpsamplingNeck:
    config.require(type="CTResNetNeck")
    stages = max(1, sum(f"neck.deconv_layers.{2 * stage}.bn.weight" in weights for stage in range(5)))
    config.require(num_deconv_kernels=(4,) * stages)
    widths = [shape_of(weights, f"neck.deconv_layers.{2 * stage}.conv.weight")[0] for stage in range(stages)]
    deformable = "neck.deconv_layers.0.conv.conv_offset.weight" in weights
    return UpsamplingNeck(channels, widths, "deformable" if deformable else "plain")
