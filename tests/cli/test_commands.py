import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import pytest

from ct_deploy import detect
from ct_deploy.build import graph
from ct_deploy.runtime.artifacts import read_spec
from tests.support.helpers import lit


def test_detect_gives_json_and_nothing_else_on_standard_output(made, command):
    records = json.loads(command("detect", made / "toy.onnx", made / "val", "--json", "-", "--threshold", 0.2).out)
    assert len(records) == 40
    assert records[0]["detections"] == detect(made / "val/001.png", made / "toy.onnx", threshold=0.2).to_records() != []
    assert (records[0]["width"], records[0]["height"]) == (150, 180)


def test_a_bad_file_is_reported_and_the_rest_go_on(made, command):
    Path("in/sub").mkdir(parents=True)
    Path("in/a.jpg").write_text("not a picture")
    for name in "in/b.png", "in/sub/b.png":
        cv2.imwrite(name, lit((64, 64), (8, 8)))
    printed = command(
        "detect", made / "lamp1.onnx", "in", "--json", "out.jsonl", "--draw", "drawn", "--canvases", "seen", status=1
    )
    assert (cv2.imread("seen/b.png.canvas.png") == lit((64, 64), (8, 8))).all()
    assert "a.jpg" in printed.error
    assert printed.out.splitlines() == [f"{Path(name)}: 1 lamp 0" for name in ("in/b.png", "in/sub/b.png")]
    assert [len(json.loads(line)["detections"]) for line in Path("out.jsonl").read_text().splitlines()] == [1, 1]
    assert all(cv2.imread(f"drawn/{name}.boxes.jpg")[38, 34].max() > 99 for name in ("b.png", "sub/b.png"))


def test_outputs_never_replace_inputs(made, command):
    shutil.copy(made / "val/001.png", "a.png")
    shutil.copy(made / "toy.onnx", "m.onnx")
    before = {name: Path(name).read_bytes() for name in ("a.png", "m.onnx")}
    assert "sources" in command("detect", "m.onnx", "a.png", "--draw", ".", status=1).error
    for arguments in (
        ("detect", "m.onnx", "--json", "a.png", made / "val/002.png"),
        ("inspect", "--json", "m.onnx"),
        ("build", "m.onnx", "-o", "a.png"),
        ("build", "m.onnx", "-o", "m.onnx"),
    ):
        assert "overwrite" in command(*arguments, status=1).error
    assert {name: Path(name).read_bytes() for name in before} == before


def test_names_stay_text(made, command):
    spec = replace(read_spec(made / "lamp1.onnx"), class_names=("\x1b[2J[bold]x\ny",))
    Path("m.onnx").write_bytes(graph.serialised(graph.load(made / "lamp1.onnx"), spec))
    cv2.imwrite("a.png", lit((64, 64), (8, 8)))
    for arguments in ("detect", "m.onnx", "a.png"), ("inspect", "m.onnx"):
        assert "\\x1b[2J[bold]x\\ny" in command(*arguments).out


def test_eval_serves_ci_by_its_status(made, command):
    against = "--images", made / "val", "--against", made / "toy.onnx"
    [result] = json.loads(command("eval", made / "toy-int8.onnx", *against, "--json", "-").out)
    assert 92 < result["agreement"] < 100
    printed = command("eval", made / "toy-int8.onnx", *against, "--min-agreement", 99.99, status=1)
    assert "AP" not in printed.out
    assert (
        "AP50" in command("eval", made / "toy.onnx", "--images", made / "val", "--annotations", made / "val.json").out
    )
    assert "different classes" in command("eval", made / "lamp1.onnx", *against, status=1).error


def test_bench_measures_what_is_in_the_models_folder(made, command):
    assert "ct-deploy export" in command("bench", status=1).error
    Path("models").mkdir()
    for name in "toy-fixed.onnx", "toy-int8.onnx":
        shutil.copy(made / name, "models")
    printed = command("bench", "--seconds", 0, "--threads", 1, "--batch", 2, "--json", "-")
    fixed, int8 = json.loads(printed.out)
    assert (fixed["canvas"], int8["canvas"], int8["precision"], int8["threads"]) == ([160, 128], [672, 512], "int8", 1)
    assert 0 < int8["engine_ms"] < int8["median_ms"] <= int8["p99_ms"]
    assert min(int8[key] for key in ("framing_ms", "results_ms", "frames_per_second", "load_ms", "file_mb")) > 0
    assert "p99" in printed.err
    assert "absent.png" in command("bench", "--image", "absent.png", status=1).error


def test_inspect(made, command):
    assert "ready: ONNX Runtime" in command("inspect").out
    assert "disc, square, triangle" in command("inspect", made / "toy-int8.onnx").out
    assert json.loads(command("inspect", made / "toy-int8.onnx", "--json", "-").out)[0]["precision"] == "int8"


@pytest.mark.parametrize(
    "arguments", [["detect"], ["fly"], ["eval", "m.onnx", "--images", "."], ["bench", "--threads", "0"]]
)
def test_wrong_usage_is_one_line_and_status_2(command, arguments):
    assert len(command(*arguments, status=2).err.splitlines()) == 1


def test_a_missing_extra_gives_the_line_that_installs_it(made, command, monkeypatch):
    monkeypatch.delitem(sys.modules, "ct_deploy.build.preparing", raising=False)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    assert "pip install '.[build]'" in command("build", made / "toy.onnx", status=1).error
