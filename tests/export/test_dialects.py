"""Checkpoints of the other frameworks, in shapes that no conformance case has."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

from ct_deploy import DeployError, Detector
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.checkpoints import xingyizhou
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.checkpoints.weights import renamed
from ct_deploy.export.exporter import export
from ct_deploy.export.own_module import export_module
from ct_deploy.measure.probes import probe_image
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.dla import Dla34, DlaNeck
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.hourglass import Hourglass
from ct_deploy.runtime.artifacts import read_spec
from tests.support.dialects import Bubbliiiing, Xingyizhou, settled
from tests.support.helpers import assert_matches_upstream

IMAGE = probe_image((150, 101))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("depth", "deformable", "heads", "width"),
    [(34, False, {"wh": 2, "hm": 7}, 0), (18, True, {"hm": 3, "reg": 2, "wh": 6}, 40)],
    ids=["res_34, head_conv 0, no offset", "resdcn_18, a size per class"],
)
def test_xingyizhou(command, made, depth, deformable, heads, width):
    theirs = settled(Xingyizhou(depth, deformable, heads, width))
    torch.save({"epoch": 1, "state_dict": theirs.state_dict()}, "m.pth", _use_new_zipfile_serialization=False)
    printed = command("export", "m.pth", "--size", 128)
    assert "Assumed BGR order (change it with --rgb)" in printed.err
    assert "Assumed a canvas" not in printed.err
    with Detector("models/m.onnx") as detector:
        assert_matches_upstream(detector.detect(IMAGE, 0), theirs.detect(IMAGE, 128), (150, 101))
    if deformable:
        pytest.importorskip("tensorrt_rtx")
        for engine, calib in ("ort", made / "calib"), ("trt", None), ("trt", made / "calib"):
            built = build("models/m.onnx", None, BuildOptions(engine, calib=calib, min_agreement=50))
            assert 0.5 < read_spec(built).verdict.lowered_share < (1 if calib else 1.01)


@torch.no_grad()
def test_bubbliiiing(tmp_path):
    theirs = settled(Bubbliiiing(classes=4))
    canvas = np.asarray(Image.fromarray(IMAGE).resize((96, 64), Image.Resampling.BICUBIC)) / 255
    canvas = (canvas - (0.40789655, 0.44719303, 0.47026116)) / (0.2886383, 0.27408165, 0.27809834)
    heat, size, offset = (dense[0] for dense in theirs(torch.tensor(canvas).float().permute(2, 0, 1)[None]))
    scores, labels = (heat.sigmoid() * (torch.max_pool2d(heat, 3, 1, 1) == heat)).max(dim=0)
    rows, columns = torch.nonzero(scores > 0.3, as_tuple=True)
    centres, reach = torch.stack([columns, rows]) + offset[:, rows, columns], size[:, rows, columns] / 2
    boxes = torch.cat([centres - reach, centres + reach]).T * torch.tensor([150 / 24, 101 / 16] * 2)
    scores, labels = scores[rows, columns], labels[rows, columns]
    kept = batched_nms(boxes, scores, labels, 0.3)
    assert len(kept) < len(boxes)

    torch.save(theirs.state_dict(), tmp_path / "m.pth")
    with Detector(export(tmp_path / "m.pth", tmp_path / "m.onnx", size=(96, 64))) as detector:
        expected = {"boxes": boxes[kept].tolist(), "scores": scores[kept].tolist(), "labels": labels[kept].tolist()}
        assert_matches_upstream(detector.detect(IMAGE, 0), expected, (150, 101))


@pytest.mark.parametrize("name", ["dla_34", "dlav0_34", "hourglass"])
def test_other_widths_of_dla_and_hourglass_are_read_from_the_weights(tmp_path, name):
    """That these networks and names are upstream's is for the conformance cases to show."""
    if name == "hourglass":
        backbone, neck, mark = Hourglass(4, [8, 8, 12, 12, 12, 16], 6), torch.nn.Identity(), "kps"
    else:
        backbone, mark = Dla34(2), "dla_up"
        neck = DlaNeck(backbone.widths, deformable=name == "dla_34")
    ours = Assembly(backbone, neck, 6 if mark == "kps" else 8, CenterNetHead(5, 12), xingyizhou.COCO_COLOURS).eval()
    renames = xingyizhou.RENAMES[name]
    state = {renamed(key, renames): value for key, value in ours.state_dict().items()}
    if name == "hourglass":
        torch.save(state, tmp_path / "m.pth")
        with pytest.raises(DeployError, match="bubbliiiing"):
            load_checkpoint(tmp_path / "m.pth")
    torch.save({"state_dict": state}, tmp_path / "m.pth")
    network, spec = load_checkpoint(tmp_path / "m.pth")
    images = torch.randn(1, 3, 128, 256)
    assert network(images)["heatmap"].shape == (1, 5, 32, 64)
    torch.testing.assert_close(network(images), ours(images))
    assert (spec.framing.canvas, spec.framing.multiple) == ((512, 512), 128 if mark == "kps" else 32)


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_users_own_module(tmp_path, probabilities):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 6, 8, stride=8)

        def forward(self, images):
            heat, size, offset = self.conv(images).split(2, dim=1)
            return heat.sigmoid() if probabilities else heat, size + 3, offset

    module, image = Own(), probe_image((96, 64))
    options = {"size": (96, 64), "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.3), "rgb": True}
    path = export_module(module, tmp_path / "m.onnx", class_names=["a", "b"], **options)
    assert module.training
    planes = (cv2.cvtColor(image, cv2.COLOR_BGR2RGB) / 255 - options["mean"]) / options["std"]
    heat, size, offset = (dense[0].detach() for dense in module(torch.tensor(planes).float().permute(2, 0, 1)[None]))
    label, row, column = np.unravel_index(int(heat.argmax()), heat.shape)
    centre, reach = torch.tensor([column, row]) + offset[:, row, column], size[:, row, column] / 2
    with Detector(path) as detector:
        best = detector.detect(image)[0]
    assert (best.labels[0], best.scores[0]) == (
        label,
        pytest.approx(float(heat.max() if probabilities else heat.max().sigmoid()), abs=1e-4),
    )
    np.testing.assert_allclose(
        best.boxes[0], (8 * torch.cat([centre - reach, centre + reach])).numpy().clip(0, [96, 64] * 2), atol=0.01
    )
    with pytest.raises(DeployError, match="3 channels"):
        export_module(module, tmp_path / "m.onnx", class_names=["a", "b", "c"], **options)
    with pytest.raises(DeployError, match="traced at 96x64"):
        build(path, tmp_path / "other.onnx", BuildOptions(size=(64, 64)))


def test_a_plateau_at_the_kth_score_does_not_fail_the_proof(tmp_path):
    """On the padding this module is constant and scores high, so which of its cells make the top K is arbitrary."""

    class Flat(torch.nn.Conv2d):
        def forward(self, images):
            heat, size, offset = super().forward(images).split(2, dim=1)
            return heat, size, offset

    module = Flat(3, 6, 4, stride=4)
    with torch.no_grad():
        module.weight[0] = -0.02
    options = {"size": (256, 256), "mean": (0.5, 0.5, 0.5), "std": (0.2, 0.2, 0.2), "rgb": True}
    assert read_spec(export_module(module, tmp_path / "m.onnx", class_names=["a", "b"], **options)).proof.boxes
