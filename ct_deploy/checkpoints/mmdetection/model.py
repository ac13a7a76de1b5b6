"""The parts of a model's config that several families share."""

from ct_deploy.checkpoints.mmdetection.section import Section
from ct_deploy.checkpoints.weights import Weights, resnet_for
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import MAX_TOP_K
from ct_deploy.runtime.suppression import FAINT, Share, Suppression


def read_resnet(config: Section, weights: Weights, levels: int = 0) -> ResNet:
    config.require(type="ResNet", strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1), num_stages=4, in_channels=3)
    config.require(deep_stem=False, avg_down=False, dcn=None, plugins=None, conv_cfg=None)
    require_batch_norm(config)
    if config.get("out_indices", list[int], [3])[-1:] != [3]:
        raise config.unsupported("out_indices")
    backbone = resnet_for(weights, [], caffe_style=config.get("style", str, "pytorch") == "caffe", levels=levels)
    if config.get("depth", int, backbone.depth) != backbone.depth:
        raise DeployError(f"its weights are of a ResNet-{backbone.depth}, and its config is not. Give its own config.")
    return backbone


def require_batch_norm(config: Section) -> None:
    norm = config.section("norm_cfg", {})
    norm.require(eps=1e-5)
    if norm.kind not in ("", "BN", "BN2d", "SyncBN", "BatchNorm2d", "SyncBatchNorm"):
        raise norm.unsupported("type")


def decode_settings(config: Section) -> Section:
    model = config.section("model")
    return (model if model.values.get("test_cfg") else config).section("test_cfg", {})  # at the top in early 2.x


def peak_window(settings: Section) -> int:
    if (window := settings.get("local_maximum_kernel", int, 3)) not in range(1, 32, 2):
        raise settings.unsupported("local_maximum_kernel")
    return window


def count(settings: Section, key: str, default: int, most: int) -> int:
    """At most `most`. A negative number is upstream's for no limit."""
    if (number := settings.get(key, int, default)) == 0:
        raise settings.unsupported(key)
    return min(number, most) if number > 0 else most


def read_suppression(settings: Section) -> Suppression:
    nms = settings.section("nms_cfg" if "nms_cfg" in settings.values else "nms")  # the first in CornerNet's of 2020
    most = count(settings, "max_per_img", 100, MAX_TOP_K)
    nms.require(class_agnostic=False, offset=0, score_threshold=0, max_num=-1)
    if nms.kind == "soft_nms":
        if nms.get("method", str, "linear") != "gaussian":
            raise nms.unsupported("method")
        if not (sigma := nms.get("sigma", float, 0.5)) > 0.02:
            raise nms.unsupported("sigma")
        return Suppression(min_score=max(nms.get("min_score", Share, 0.001), FAINT), sigma=sigma, most=most)
    nms.require(type="nms")
    iou = nms.get("iou_thr" if "iou_thr" in nms.values else "iou_threshold", Share)  # the first in early 2.x
    return Suppression(iou, FAINT, most=most)
