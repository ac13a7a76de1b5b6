import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from ct_deploy.build import graph
from ct_deploy.build.samples import choose_samples
from ct_deploy.measure.evaluation import evaluate
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.reporter import SILENT
from tests.support.helpers import python


@pytest.fixture
def fragile(made, tmp_path):
    """The toy with the same function, but one channel between two layers 3,000 times as large as the others."""
    model = graph.load(made / "toy.onnx")
    layers, op = {node.name: node for node in model.graph}, graph.Writer(model.graph)
    writer, reader = layers["neck.4.conv"], layers["neck.5.conv"]
    gain = np.where(np.arange(16) < 2, 3000, 1).astype(np.float32)
    writer.replace_input_with(2, op.constant(graph.constant(writer, 2) * gain))
    writer.replace_input_with(1, op.constant(graph.constant(writer, 1) * gain[:, None, None, None]))
    reader.replace_input_with(1, op.constant(graph.constant(reader, 1) / gain[:, None, None, None]))
    (tmp_path / "fragile.onnx").write_bytes(graph.serialised(graph.tidy(model)))
    return tmp_path / "fragile.onnx"


def test_the_default_build_reports_agreement_and_never_calls_it_ap(made, command):
    printed = command("build", made / "toy.onnx", "--precision", "int8", "--calib", made / "calib")
    assert "agreement with FP32" in printed.out
    assert "% of the convolutions' arithmetic" in printed.out
    assert "AP" not in printed.out + printed.err
    command("build", made / "toy.onnx", "--calib", made / "calib", "-o", "again.onnx")
    assert Path("models/toy.ort-int8.onnx").read_bytes() == Path("again.onnx").read_bytes()


def test_int8_and_fp32_builds_keep_the_ap(made, command):
    command("build", made / "toy.onnx")
    models = [made / "toy.onnx", "models/toy.ort-fp32.onnx", made / "toy-int8.onnx"]
    exported, fp32, int8 = (result.accuracy.ap50 for result in evaluate(models, made / "val", made / "val.json"))
    assert exported > 75
    assert fp32 == pytest.approx(exported, abs=0.01)
    assert int8 == pytest.approx(exported, abs=2)


def test_sensitive_layers_are_kept_in_float(made, command, fragile):
    printed = command("build", fragile, "--calib", made / "calib", "-o", "m.onnx")
    verdict = read_spec("m.onnx").verdict
    assert set(verdict.float_layers) == {"neck.4.conv", "neck.5.conv"}
    assert 0.8 < verdict.lowered_share < 0.99
    assert "kept in float: neck" in printed.out
    assert evaluate(["m.onnx"], made / "val", against=made / "toy.onnx")[0].agreement > 95


def test_with_labels_the_limit_is_in_ap(made, command, fragile):
    labels = "--images", made / "val", "--annotations", made / "val.json", "--max-drop", 3
    printed = command("build", fragile, "--calib", made / "calib", *labels, "-o", "m.onnx")
    verdict = read_spec("m.onnx").verdict
    before, after = evaluate([fragile, "m.onnx"], made / "val", made / "val.json")
    assert (verdict.reference, verdict.value) == pytest.approx((before.accuracy.ap, after.accuracy.ap))
    assert (verdict.measure, verdict.least) == ("ap", verdict.reference - 3)
    assert verdict.float_layers
    assert "AP" in printed.out


def test_a_bad_model_is_not_written(made, command, tmp_path):
    (tmp_path / "m.onnx").write_text("earlier")
    options = "--calib", made / "calib", "--min-agreement", 99.99, "-o", "m.onnx"
    assert "No model was written" in command("build", made / "toy.onnx", *options, status=1).error
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.onnx", "earlier")]


def test_a_new_canvas_is_reported_apart(made, command):
    printed = command("build", made / "toy.onnx", "--calib", made / "calib", "--size", "160x128", "-o", "m.onnx")
    assert "The new canvas alone changes the boxes" in printed.err
    assert read_spec("m.onnx").framing.canvas == (160, 128)
    assert read_spec("m.onnx").verdict.value > 95


@pytest.mark.parametrize("separate", [False, True])
def test_the_gate_sees_no_calibration_image_even_under_another_name(made, tmp_path, separate):
    for folder in "all/a", "all/b":
        shutil.copytree(made / "calib", tmp_path / folder)
    shutil.copytree(made / "val", tmp_path / "all/b/more")
    sources = (tmp_path / "all/a", tmp_path / "all/b") if separate else (tmp_path / "all", None)
    samples = choose_samples(*sources, None, tmp_path, SILENT)
    contents = [path.read_bytes() for path in (*samples.calibration, *samples.gate)]
    assert len(set(contents)) == len(contents) == 88


@pytest.mark.parametrize(
    ("picture", "count", "message"),
    [
        (None, 0, "holds no images"),
        (lambda index: np.full((64, 64 + index, 3), 0, np.uint8), 20, "blank"),
        (lambda index: np.random.default_rng(index).integers(0, 12, (64, 64, 3), np.uint8), 20, "finds nothing"),
    ],
)
def test_useless_calibration_data_is_refused(made, command, tmp_path, picture, count, message):
    (tmp_path / "calib").mkdir()
    for index in range(count):
        cv2.imwrite(f"calib/{index}.png", picture(index))
    assert message in command("build", made / "lamp1.onnx", "--calib", "calib", status=1).error
    assert not list(tmp_path.glob("models/*"))


def test_a_video_calibrates(made, command):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (160, 160))
    for path in sorted((made / "calib").iterdir()):
        writer.write(cv2.resize(cv2.imread(str(path)), (160, 160)))
    writer.release()
    assert "on 24 images" in command("build", made / "toy.onnx", "--calib", "clip.avi").out


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("toy.onnx", ["--precision", "int8"], "--calib"),
        ("toy.onnx", ["--precision", "fp16"], "Choose from"),
        ("toy.onnx", ["--max-drop", "1"], "--annotations"),
        ("toy.onnx", ["--max-batch", "4"], "--engine trt"),
        ("toy-int8.onnx", [], "already built"),
        ("toy.pth", [], "ct-deploy export"),
    ],
)
def test_mistakes(made, command, model, options, message):
    assert message in command("build", made / model, *options, status=1).error


def test_build_needs_no_torch(made, tmp_path):
    code = """
    import sys
    from ct_deploy.cli import run
    assert run(["build", sys.argv[1], "--calib", sys.argv[2]]) == 0
    assert "torch" not in sys.modules
    """
    python(code, made / "toy.onnx", made / "calib", cwd=tmp_path)


def test_a_build_without_pictures_says_what_it_did_not_measure(made, command):
    printed = command("build", made / "toy.onnx", "--size", "64x64")
    assert "was not measured" in printed.err
    assert "made-up images" in printed.out
    assert "on 40 images" in command("build", made / "toy.onnx", "--images", made / "val").out


def test_one_bad_picture_does_not_stop_a_build(made, command):
    shutil.copytree(made / "calib", "calib")
    Path("calib/007.png").write_bytes(b"cut")
    assert "Skipped: calib" in command("build", made / "toy.onnx", "--calib", "calib").err
