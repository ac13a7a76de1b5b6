import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from ct_deploy.runtime.video import frames
from tests.support.helpers import lit, write_video


def test_a_video_gives_json_lines_and_a_video(made, command):
    write_video("v.avi", [lit((96, 64), (8, 4 + step)) for step in range(12)], rate=5)
    lines = command("detect", made / "lamp1.onnx", "v.avi", "--json", "-", "--lines", "--draw", "out").out.splitlines()
    last = json.loads(lines[-1])
    assert (len(lines), last["frame"], last["seconds"], last["detections"][0]["box"]) == (12, 11, 2.2, [54, 30, 70, 38])
    drawn = list(frames(Path("out/v.avi.boxes.mp4")))
    assert (len(drawn), drawn[0][2]) == (12, 5)
    assert drawn[-1][0][38, 62].max() > 99 > drawn[0][0][38, 62].max()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_valid_output(made, tmp_path, stop):
    write_video(tmp_path / "v.avi", [lit((64, 64), (8, 8))] * 20_000)
    arguments = ["detect", made / "lamp1.onnx", "v.avi", "--json", "out.json", "--draw", "out"]
    with subprocess.Popen(
        [sys.executable, "-m", "ct_deploy", *arguments], cwd=tmp_path, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(stop)
        child.communicate()
    assert child.returncode == 128 + stop
    records = json.loads((tmp_path / "out.json").read_text())
    assert 0 < len(records) == len(list(frames(tmp_path / "out/v.avi.boxes.mp4"))) < 20_000
    assert not list(tmp_path.rglob(".*"))


def test_classes_and_their_thresholds(made, command):
    cv2.imwrite("a.png", lit((64, 64), (3, 3), colour=(110, 0, 0)) + lit((64, 64), (9, 9), colour=(0, 0, 130)))

    def printed(*options, **expected):
        return command("detect", made / "lamp80.onnx", "a.png", *options, **expected)

    assert printed("--threshold", 0.2).out == "a.png: 1 lamp 0, 1 lamp 79\n"
    assert printed("--threshold", 0.2, "--threshold", "lamp 0=0.6").out == "a.png: 1 lamp 79\n"
    assert printed("--threshold", 0.2, "--class", "lamp 0", "--tile", 64).out == "a.png: 1 lamp 0\n"
    assert "no class 'cat'" in printed("--class", "cat", status=1).error
    assert "person=0.5" in printed("--threshold", "lamp 0=high", status=2).error


def test_coco_results_are_what_eval_and_pycocotools_read(made, command):
    from pycocotools.coco import COCO

    model, labels = made / "toy.onnx", json.loads((made / "val.json").read_text())
    command("detect", model, made / "val", "--threshold", 0, "--coco", "plain.json")
    [result] = json.loads(
        command("eval", model, "--images", made / "val", "--against", "plain.json", "--json", "-").out
    )
    assert result["same_boxes"] == 100

    labels["images"] = [{**image, "id": 100 + image["id"]} for image in labels["images"]]
    labels["categories"] = [{**category, "id": 7 * category["id"]} for category in labels["categories"]]
    Path("labels.json").write_text(json.dumps({**labels, "annotations": [], "info": {}}))
    command("detect", model, made / "val", "--coco", "ids.json", "--annotations", "labels.json")
    assert {one["category_id"] for one in COCO("labels.json").loadRes("ids.json").anns.values()} == {7, 14, 21}

    shutil.copytree(made / "val", "again")
    assert "Several files" in command("detect", model, made / "val", "again", "--coco", "x.json", status=1).error
