"""CornerNet and CentripetalNet, on Hourglass-104."""

import torch
from torch import nn

from ct_deploy.checkpoints.mmdetection.model import (
    count,
    decode_settings,
    peak_window,
    read_suppression,
    require_batch_norm,
)
from ct_deploy.checkpoints.mmdetection.pipeline import (
    read_centred_framing,
    read_normalisation,
    read_training_size,
    tests_mirrored,
)
from ct_deploy.checkpoints.mmdetection.section import Section
from ct_deploy.checkpoints.reading import NO_MIRROR, Reading
from ct_deploy.checkpoints.weights import Weights, hourglass_for, load_strictly, shape_of, without
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.families.centripetalnet import CentripetalHead
from ct_deploy.networks.families.cornernet import CornerHead
from ct_deploy.networks.keypoints import MULTIPLE

STOCK = None
_CORNER = r"^heads\.(tl|br)"
RENAMES = [
    (r"^backbone\.pre\.0", "backbone.stem.0"),
    (r"^backbone\.pre\.1", "backbone.stem.1.0"),
    (r"^backbone\.kps", "backbone.hourglass_modules"),
    (r"^backbone\.cnvs", "backbone.out_convs"),
    (r"^backbone\.from_stem", "backbone.conv1x1s.0"),
    (r"^backbone\.from_first", "backbone.remap_convs.0"),
    (r"^backbone\.between", "backbone.inters.0"),
    (r"^(heads\..*)\.0\.", r"\1.0.conv."),
    (r"^(heads\..*)\.2\.", r"\1.1.conv."),
    (r"_pool\.vertical", "_pool.direction1_conv"),
    (r"_pool\.horizontal", "_pool.direction2_conv"),
    (r"_pool\.joined", "_pool.aftpool_conv"),
    (r"_pool\.shortcut", "_pool.conv1"),
    (r"_pool\.last", "_pool.conv2"),
    (rf"{_CORNER}_(pool|heat|off|emb)\w*", r"bbox_head.\1_\2.1"),
    (rf"{_CORNER}_shift\.guide", r"bbox_head.\1_guiding_shift.1"),
    (rf"{_CORNER}_shift\.steering", r"bbox_head.\1_dcn_offset.1.conv"),
    (rf"{_CORNER}_shift\.adaption", r"bbox_head.\1_feat_adaption.1"),
    (rf"{_CORNER}_shift\.shift", r"bbox_head.\1_centripetal_shift.1"),
]
_HEADS = {"CornerHead": ("CornerNet", CornerHead), "CentripetalHead": ("CentripetalNet", CentripetalHead)}
_MOST_CORNERS = 1000
_PAIRS = 1000


def read(config: Section, weights: Weights) -> Reading:
    model, settings = config.section("model"), decode_settings(config)
    model.require(type="CornerNet", neck=None)
    model.section("backbone").require(type="HourglassNet")
    require_batch_norm(model.section("backbone"))
    if (section := model.section("bbox_head")).kind not in _HEADS:
        raise section.unsupported("type")
    name, kind = _HEADS[section.kind]
    weights = without(weights, r"bbox_head\.\w+\.0\.")  # the first hourglass's heads
    classes, width = shape_of(weights, "bbox_head.tl_heat.1.1.conv.weight")[:2]
    framing, normalisation = read_centred_framing(config, odd_multiple=MULTIPLE), read_normalisation(config)
    levels = framing.pad_colour[::-1] if normalisation.rgb else framing.pad_colour
    head = kind(
        classes,
        width,
        pool_width=shape_of(weights, "bbox_head.tl_pool.1.direction1_conv.conv.weight")[0],
        corners=count(settings, "corner_topk", 100, _MOST_CORNERS),
        peak_window=peak_window(settings),
        max_distance=settings.get("distance_threshold", float, 0.5),
        padding=tuple(
            (level - mean) / std for level, mean, std in zip(levels, normalisation.mean, normalisation.std, strict=True)
        ),
    )
    with torch.device("meta"):
        backbone = hourglass_for(weights, RENAMES)
        network = Assembly(backbone, nn.Identity(), backbone.channels, head, normalisation)
    load_strictly(network, weights, RENAMES)
    return Reading(
        network,
        family=name.lower(),
        description=name,
        framing=framing,
        top_k=_PAIRS,
        training_size=read_training_size(config),
        suppression=read_suppression(settings),
        notes=[NO_MIRROR] * tests_mirrored(config),
    )
