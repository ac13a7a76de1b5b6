import json

import cv2
from skimage import data

from ct_deploy import detect
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.runtime.suppression import overlaps
from ct_deploy.training.inference import detect_as_saved
from tests.support.helpers import ROOT, detections

MODEL = ROOT / "models/people.pth"


def test_it_is_small_and_finds_the_photographer(tmp_path):
    """It also stands for every checkpoint that was stored in format 1."""
    assert MODEL.stat().st_size <= 3e6
    cv2.imwrite(str(tmp_path / "a.png"), data.camera())
    [found] = detect_as_saved(*load_checkpoint(MODEL), [tmp_path / "a.png"])
    assert found[found.scores > 0.3].names == ["person"]
    assert overlaps(found.boxes, detections([0, 65, 335, 512], [1]).boxes)[0, 0] > 0.7


def test_its_ap_and_its_int8_build(outside_data, command):
    people = outside_data / "data/people"
    command("export", MODEL)
    command("build", "models/people.onnx", "--calib", people / "train")
    models = "models/people.onnx", "models/people.ort-int8.onnx"
    printed = command("eval", *models, "--images", people / "val", "--annotations", people / "val.json", "--json", "-")
    assert min(result["accuracy"]["ap"] for result in json.loads(printed.out)) > 26
    video = cv2.VideoCapture(str(outside_data / "data/video/one-by-one-person-detection.mp4"))
    for frame, count in {0: 0, 100: 1, 300: 1, 600: 1, 900: 0}.items():
        video.set(cv2.CAP_PROP_POS_FRAMES, frame)
        assert len(detect(video.read()[1], models[0])) == count
