"""What the readers of the other families make of configs and containers."""

import numpy as np
import pytest
import torch
from torchvision.models.detection import FCOS
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from ct_deploy import DeployError
from ct_deploy.checkpoints.config_text import parse_config
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.suppression import Suppression
from tests.support.helpers import assert_matches_upstream
from tests.support.relatives import write_checkpoint
from tests.support.unexported import detect_in_pytorch


class Notes(Reporter):
    text = ""

    def note(self, text):
        self.text += text


def edited(family, folder, change, **options):
    container = torch.load(path := write_checkpoint(family, folder / "m.pth"))
    change(config := parse_config(container["meta"]["cfg"]))
    container["meta"]["cfg"] = "\n".join(f"{name} = {value!r}" for name, value in config.items())
    torch.save(container, path)
    return load_checkpoint(path, **options)


def setting(path, **values):
    def change(config):
        for key in path.split("."):
            config = config[key]
        config.update(values)

    return change


def in_version_2(*steps, **wrapper):
    def change(config):
        del config["model"]["data_preprocessor"]
        config["test_pipeline"] = [{"type": "MultiScaleFlipAug", "transforms": steps, **wrapper}]

    return change


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("fcos", setting("model.bbox_head", type="NASFCOSHead"), "NASFCOSHead"),
        ("fcos", setting("model.bbox_head", dcn_on_last_conv=True), "dcn_on_last_conv"),
        ("fcos", setting("model.bbox_head", strides=[4, 8, 16, 32, 64]), "strides"),
        ("fcos", setting("model.bbox_head.norm_cfg", num_groups=5), "num_groups"),
        ("fcos", setting("model.neck", upsample_cfg={"mode": "bilinear"}), "mode"),
        ("fcos", setting("model.data_preprocessor", pad_value=114), "pad_value"),
        ("fcos", setting("model.test_cfg", min_bbox_size=8), "min_bbox_size"),
        ("fcos", setting("model.test_cfg.nms", class_agnostic=True), "class_agnostic"),
        ("fcos", in_version_2({"type": "Normalize"}, flip=True), "flip"),
        ("foveabox", setting("model.bbox_head", with_deform=True), "with_deform"),
        ("fsaf", setting("model.bbox_head", type="RetinaHead"), "RetinaHead"),
        ("fsaf", setting("model.bbox_head.anchor_generator", center_offset=0.5), "center_offset"),
        ("cornernet", setting("model.test_cfg.nms", method="linear"), "method"),
        ("cornernet", lambda config: config["test_pipeline"][1].update(test_pad_add_pix=1), "test_pad_add_pix"),
    ],
)
def test_a_setting_that_would_change_the_boxes_is_never_ignored(tmp_path, family, change, named):
    with pytest.raises(DeployError, match=f"{named}.*does not reproduce"):
        edited(family, tmp_path, change)


@pytest.mark.parametrize(("order", "colour"), [(1, (3, 2, 1)), (-1, (0, 0, 0))])
def test_version_2_pads_with_the_mean_only_after_normalising(tmp_path, order, colour):
    steps = [{"type": "Normalize", "mean": [1, 2, 3], "std": [1, 1, 1]}, {"type": "Pad", "size_divisor": 64}][::order]
    spec = edited("fcos", tmp_path, in_version_2({"type": "Resize"}, *steps, img_scale=(600, 400)))[1]
    assert spec.framing == Framing(64, "fit", (600, 400), pad_colour=colour, centred=False)


def test_the_suppression_is_the_configs(tmp_path):
    change = setting("model.test_cfg", max_per_img=7, nms={"type": "soft_nms", "method": "gaussian", "sigma": 0.3})
    assert edited("foveabox", tmp_path, change)[1].suppression == Suppression(1, 0.001, 0.3, 7, clip_inset=1)


def test_spellings_of_2020(tmp_path):
    def as_nms_cfg(config):
        config["model"]["test_cfg"]["nms_cfg"] = config["model"]["test_cfg"].pop("nms")

    assert edited("cornernet", tmp_path, as_nms_cfg)[1].suppression.sigma == 0.5
    container = torch.load(path := write_checkpoint("foveabox", tmp_path / "m.pth"))
    expected = load_checkpoint(path)[0].state_dict()
    container["state_dict"] = {
        key.replace("d.conv_", "d.fovea_"): value for key, value in container["state_dict"].items()
    }
    torch.save(container, path)
    torch.testing.assert_close(load_checkpoint(path)[0].state_dict(), expected)


def test_padding_that_follows_normalising_follows_another_mean(tmp_path):
    hints = Hints(mean=(10, 20, 30), std=(50, 50, 50))
    assert load_checkpoint(write_checkpoint("fsaf", tmp_path / "m.pth"), hints)[1].framing.pad_colour == (30, 20, 10)


def test_corners_are_held_to_the_padding_but_not_to_a_plain_background(tmp_path):
    network, spec = load_checkpoint(write_checkpoint("cornernet", tmp_path / "m.pth"), Hints(size=(128, 128)))
    for size, margin in ((128, 128), [0, 0]), ((100, 60), [14, 34]):
        canvas = spec.framing.frame(np.full((*size[::-1], 3), 255, np.uint8))[0]
        assert network(network.normalise(torch.from_numpy(canvas)))["margin"].flatten().tolist() == margin


def test_the_zoos_flip_test_is_left_out_with_a_note(tmp_path):
    pad = {"type": "RandomCenterCropPad", "mean": [1, 2, 3], "test_pad_mode": ["logical_or", 127]}
    edited("cornernet", tmp_path, in_version_2(pad, {"type": "Normalize"}, flip=True), reporter=(notes := Notes()))
    assert "mirrored image" in notes.text


def test_without_its_config_a_pyramid_is_not_guessed_at(tmp_path):
    container = torch.load(path := write_checkpoint("fcos", tmp_path / "m.pth"))
    torch.save(container["state_dict"], path)
    with pytest.raises(DeployError, match="--config"):
        load_checkpoint(path)
    (tmp_path / "config.py").write_text(container["meta"]["cfg"])
    assert load_checkpoint(path, Hints(config=tmp_path / "config.py"))[1].family == "fcos"


@torch.no_grad()
def test_torchvisions_own_fcos_gives_the_same_boxes(tmp_path):
    torch.manual_seed(0)
    layers = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **layers)
    theirs = FCOS(backbone, num_classes=3, min_size=96, max_size=160, score_thresh=0.1).eval()
    theirs.head.regression_head.bbox_reg.bias.fill_(1)
    theirs.head.classification_head.cls_logits.weight *= 3
    torch.save({"model": theirs.state_dict()}, tmp_path / "m.pth")
    image = probe_image((160, 96))
    [expected] = theirs([torch.from_numpy(image).flip(2).permute(2, 0, 1) / 255])
    [found] = detect_in_pytorch(tmp_path / "m.pth", [image], Hints(size=(160, 96), min_score=0.1))
    assert_matches_upstream(found, {name: values.tolist() for name, values in expected.items()}, (160, 96))
