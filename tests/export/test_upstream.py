"""Real checkpoints, against the detections and the AP of the frameworks that trained them."""

import json
import subprocess
import sys

import cv2
import pytest

from ct_deploy import Detector
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.export.exporter import export
from ct_deploy.measure.evaluation import evaluate
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.framing import size_of
from ct_deploy.runtime.images import load_image
from tests.support.helpers import EVERY_BUILD, assert_matches_upstream
from tests.support.unexported import detect_in_pytorch

CASES = [
    "mmdet_centernet_r18",
    "mmdet_centernet_r18_training",
    "mmdet_centernet_r18_dcnv2",
    "mmdet2_centernet_r18_dcnv2",
    "bubbliiiing_resnet50_voc",
]
CASES += [
    f"xingyizhou_{name}"
    for name in ("res_18", "res_50", "resdcn_18", "resdcn_18_pascal", "resdcn_101", "dla_34", "dlav0_34", "hourglass")
]
CASES += [f"mmdet_{name}" for name in ("fcos_r50_caffe", "fcos_r50_normbbox", "fovea_r50", "fsaf_r50")]
CASES += ["torchvision_fcos_r50", "mmdet_cornernet_hourglass104", "mmdet_centripetalnet_hourglass104", "extremenet"]
# Tracing takes up to minutes, so CI exports these, and compares the others before that step.
EXPORTED = {"mmdet_centernet_r18_dcnv2", "xingyizhou_dla_34", "torchvision_fcos_r50"}


def assert_all_match(model, expected, folder, hints=None, floor=0):
    lists = expected.get("uint8_canvas", expected.get(f"opencv{cv2.__version__[0]}", expected["images"]))
    images = [load_image(folder / name) for name in lists]
    found = Detector(model).detect(images, 0) if model.suffix == ".onnx" else detect_in_pytorch(model, images, hints)
    for image, ours, theirs in zip(images, found, lists.values(), strict=True):
        assert_matches_upstream(ours, theirs, size_of(image), floor)


@pytest.mark.parametrize("case", CASES)
def test_conformance_case(outside_data, tmp_path, case):
    kit, model = outside_data / "conformance", tmp_path / "m.pth"
    subprocess.run([sys.executable, kit / "checkpoint.py", kit / "cases" / case, model], check=True)
    if case in EXPORTED or EVERY_BUILD:
        model = export(model, tmp_path / "m.onnx")
        assert read_spec(model).class_names[-1] in ("toothbrush", "tvmonitor")
    floor = 0.1 * (case == "extremenet")  # below it, upstream's lists hold stale repeats
    assert_all_match(
        model, json.loads((kit / "cases" / case / "expected.json").read_text()), kit / "images", None, floor
    )
    if EVERY_BUILD:  # seeded weights say nothing about accuracy, so no limit
        pictures = {"calib": outside_data / "data/formats/misc", "size": (128, 128), "min_agreement": 0}
        for engine, precision in ("trt", "fp16"), ("trt", "int8"), ("ort", "int8"):
            options = BuildOptions(engine, precision, **pictures)
            assert read_spec(build(model, tmp_path / f"{engine}-{precision}", options)).verdict.lowered_share > 0.5
    for file in tmp_path.iterdir():  # up to 1.5 GB, which pytest would keep
        file.unlink()


def test_keep_res(outside_data, tmp_path):
    kit = outside_data / "conformance"
    case = kit / "cases/xingyizhou_res_18"
    subprocess.run([sys.executable, kit / "checkpoint.py", case, tmp_path / "m.pth"], check=True)
    expected = {"images": json.loads((case / "expected.json").read_text())["keep_res"]}
    assert_all_match(tmp_path / "m.pth", expected, kit / "images", Hints(keep_res=True))


@pytest.mark.parametrize("name", ["bccd", "people"])
def test_trained_checkpoint(outside_data, tmp_path, name):
    data = outside_data / "data" / name
    expected = json.loads((outside_data / f"checkpoints/centernet_r18_{name}.expected.json").read_text())
    model = export(outside_data / f"checkpoints/centernet_r18_{name}.pth", tmp_path / "m.onnx", images=data / "val")
    assert_all_match(model, expected, data / "val")
    int8 = build(model, tmp_path / "int8.onnx", BuildOptions(calib=data / "train"))
    exported, quantised = (result.accuracy.ap for result in evaluate([model, int8], data / "val", data / "val.json"))
    assert exported == pytest.approx(expected["ap_clipped"], abs=0.2)
    assert quantised >= exported - 0.5
    assert read_spec(int8).verdict.float_layers == ()
