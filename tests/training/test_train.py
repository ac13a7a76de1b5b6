import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from ct_deploy import DeployError
from ct_deploy.checkpoints import native
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.checkpoints.xingyizhou import COCO_COLOURS
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.dla import Dla34, DlaNeck
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.hourglass import Hourglass
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.spec import Spec
from ct_deploy.training.families import FAMILIES
from ct_deploy.training.options import TrainOptions
from ct_deploy.training.start import new_network, output_layers, with_classes
from ct_deploy.training.trainer import train
from tests.support.relatives import write_checkpoint

SMALL = "mobilenetv4_conv_small_050"


@pytest.fixture
def options(made):
    return TrainOptions(made / "val.json", made / "val", start=made / "toy.pth", size=128, crop=64, epochs=4, threads=1)


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]


def test_from_labelled_images_to_a_model_with_the_trainers_own_ap(made, command):
    labels = "--annotations", made / "val.json", "--images", made / "val"
    network = "--family", "centernet-iou", "--backbone", SMALL, "--no-pretrained", "--stride", 8, "--size", 96
    run = "--val-annotations", made / "val.json", "--epochs", 30, "--learning-rate", 0.005, "--threads", 1
    printed = command("train", *labels, *network, *run, "-o", "m.pth")
    assert re.search(r"0 objects .* share their centre cell", printed.err)
    assert re.search(r"epoch 29/30  loss \S+  \d+ s left", printed.err)
    assert "trained on too" in printed.err
    assert sorted(path.name for path in Path().iterdir()) == ["m.curves.png", "m.pth"]
    command("export", "m.pth")
    [result] = json.loads(command("eval", "models/m.onnx", *labels, "--json", "-").out)
    assert result["accuracy"]["ap50"] > 70
    assert result["accuracy"]["ap"] == pytest.approx(float(re.search(r"AP ([\d.]+),", printed.out)[1]), abs=0.011)
    assert "ends in .pth" in command("train", *labels, "-o", "m.onnx", status=1).error
    assert "exists" in command("train", *labels, "-o", "m.pth", status=1).error


class Killed(BaseException):
    pass


class Killer(Reporter):
    """Stops the run in the middle of its third epoch."""

    armed = False

    def note(self, text):
        self.armed = text.startswith("epoch 2/")

    def track(self, items, title, total=None):
        for index, item in enumerate(items):
            if self.armed and index == 2:
                raise Killed
            yield item


def test_a_killed_run_resumes_to_the_same_weights(options, tmp_path):
    whole = train(tmp_path / "whole.pth", options)
    with pytest.raises(Killed):
        train(tmp_path / "m.pth", options, Killer())
    assert load_checkpoint(tmp_path / "m.pth")[1].class_names == ("disc", "square", "triangle")
    with pytest.raises(DeployError, match="--resume"):
        train(tmp_path / "m.pth", options)
    with pytest.raises(DeployError, match="another epochs"):
        train(tmp_path / "m.pth", replace(options, resume=True, epochs=9))
    (tmp_path / "m.pth").rename(tmp_path / "aside.pth")
    with pytest.raises(DeployError, match="best weights"):
        train(tmp_path / "m.pth", replace(options, resume=True))
    (tmp_path / "aside.pth").rename(tmp_path / "m.pth")
    resumed = train(tmp_path / "m.pth", replace(options, resume=True))
    assert [(epoch.losses, epoch.ap) for epoch in resumed] == [(epoch.losses, epoch.ap) for epoch in whole]
    torch.testing.assert_close(weights_in(tmp_path / "m.pth"), weights_in(tmp_path / "whole.pth"), rtol=0, atol=0)


def test_the_default_network_learns(options, tmp_path):
    first, *_, last = train(tmp_path / "m.pth", replace(options, start=None, pretrained=False, size=64, epochs=3))
    assert last.losses["heatmap"] < 0.9 * first.losses["heatmap"]
    network, spec = load_checkpoint(tmp_path / "m.pth")
    assert (network.backbone.depth, len(network.neck), network.head.stride, spec.category_ids) == (18, 6, 4, (1, 2, 3))


@pytest.mark.parametrize("family", ["csp", "densebox", "fcos", "yolov1"])
def test_the_other_families_learn(options, tmp_path, family):
    choices = {"start": None, "backbone": SMALL, "pretrained": False, "size": 96, "crop": None}
    stride = 16 if family == "yolov1" else 8
    history = train(
        tmp_path / "m.pth", replace(options, family=family, stride=stride, epochs=20, learning_rate=0.002, **choices)
    )
    assert history[-1].ap50 > max(15, history[0].ap50)
    assert load_checkpoint(tmp_path / "m.pth")[1].family == family


@pytest.mark.parametrize(
    ("start", "asked", "family"),
    [
        ("foveabox", None, "fcos"),
        ("cornernet", None, "centernet"),
        ("csp", None, "csp"),
        ("csp", "densebox", "densebox"),
    ],
)
def test_fine_tuning_takes_a_family_that_fits_the_body(options, tmp_path, start, asked, family):
    options = replace(options, start=write_checkpoint(start, tmp_path / "old.pth"), size=64, crop=None, epochs=1)
    train(tmp_path / "m.pth", replace(options, family=asked, learning_rate=1e-5))
    (old, _), (new, spec) = load_checkpoint(options.start), load_checkpoint(tmp_path / "m.pth")
    assert (spec.family, new.head.classes) == (family, 3)
    torch.testing.assert_close(list(new.backbone.parameters()), list(old.backbone.parameters()), atol=0.01, rtol=0)
    kept = all(map(torch.allclose, new.backbone.buffers(), old.backbone.buffers()))
    assert kept == (family == "fcos")


def test_fine_tuning_keeps_the_classes_that_keep_their_name(made):
    old = load_checkpoint(made / "toy.pth")[0]
    new = with_classes(
        old, FAMILIES["centernet"], ["disc", "square", "triangle"], ["triangle", "star", "disc", "ring"], 30
    )
    before, after = (output_layers(network)["heatmap"].weight for network in (old, new))
    assert torch.equal(after[[0, 2]], before[[2, 0]])
    assert not torch.equal(after[1], before[1])
    changed = {key for key, value in new.state_dict().items() if not torch.equal(value, old.state_dict()[key])}
    assert changed == {"heads.heatmap.2.weight", "heads.heatmap.2.bias"}


@pytest.mark.parametrize(("backbone", "name"), [(None, "resnet18"), (SMALL, SMALL)])
def test_backbones_start_from_the_hubs_weights(options, tmp_path, monkeypatch, backbone, name):
    safetensors.torch.save_file(weights := timm.create_model(name).state_dict(), tmp_path / "w.safetensors")
    create, hub = timm.create_model, {"file": str(tmp_path / "w.safetensors"), "mean": (0.5, 0.5, 0.5)}
    monkeypatch.setattr(
        timm, "create_model", lambda *given, **named: create(*given, **named, pretrained_cfg_overlay=hub)
    )
    network = new_network(replace(options, start=None, backbone=backbone), FAMILIES["centernet"], 1, 30, SILENT)
    assert all(
        torch.equal(value, weights[key.removeprefix("body.")]) for key, value in network.backbone.state_dict().items()
    )
    assert network.normalisation.mean == (127.5,) * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"family": "yolo9"}, "Choose from"),
        ({"start": None, "backbone": "hf-hub:someone/model"}, "no network named"),
        ({"start": None, "backbone": "vit_tiny_patch16_224"}, "cannot be a backbone"),
        ({"family": "fcos"}, "does not fit"),
        ({"crop": 100}, "Give 128"),
        ({"device": "cuda:99"}, "sees no GPU"),
    ],
)
def test_mistakes_name_their_cure_and_leave_nothing(options, tmp_path, change, message):
    with pytest.raises(DeployError, match=message):
        train(tmp_path / "m.pth", replace(options, **change))
    assert not list(tmp_path.iterdir())


def test_a_damaged_image_is_named(made, options, tmp_path):
    images = shutil.copytree(made / "val", tmp_path / "images")
    for path in images.iterdir():
        path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DeployError, match=r"^\S+png is damaged"):
        train(tmp_path / "m.pth", replace(options, images=images))


@pytest.mark.parametrize("body", ["dla_34", "dlav0_34", "hourglass", "resdcn"])
def test_every_body_that_we_read_can_be_fine_tuned_and_read_again(made, options, tmp_path, body):
    # No strided 1x1 layer reads under 8 channels: on AVX2, PyTorch's gradient for one overruns its buffer.
    if body == "hourglass":
        parts = Hourglass(8, [8, 8, 12, 12, 12, 16], 8), torch.nn.Identity()
    elif body == "resdcn":
        parts = ResNet(50, 8, 8, caffe_style=True), UpsamplingNeck(256, [8, 8, 8], "deformable")
    else:
        parts = (dla := Dla34(2)), DlaNeck(dla.widths, deformable=body == "dla_34")
    head = CenterNetHead(5, width=0 if body == "resdcn" else 4, has_offset=False, size_per_class=True)
    framing = Framing(128 if body == "hourglass" else 32, "fit", (64, 64))
    native.write(
        Assembly(*parts, 8, head, COCO_COLOURS),
        Spec("centernet-iou", tuple("abcde"), framing, 50),
        tmp_path / "old.pth",
    )
    train(tmp_path / "new.pth", replace(options, start=tmp_path / "old.pth", size=None, crop=None, epochs=1, batch=18))
    network, spec = load_checkpoint(tmp_path / "new.pth")
    assert (spec.family, spec.framing.target, spec.framing.multiple) == ("centernet-iou", (64, 64), framing.multiple)
    assert [layer.out_channels for layer in output_layers(network).values()] == [3, 2, 2]
    before, after = weights_in(tmp_path / "old.pth"), weights_in(tmp_path / "new.pth")
    moved = [not torch.equal(after[key], value) for key, value in before.items() if value.ndim == 4]
    assert sum(moved) > 0.7 * len(moved)
