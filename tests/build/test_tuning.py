import pytest

from ct_deploy.build import graph, tuning
from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.engines import engine_state


def test_the_default_build_is_reproducible(made, command, tmp_path):
    command("build", made / "toy.onnx", "--calib", made / "calib", "-o", "again.onnx")
    command("build", made / "toy.onnx", "--calib", made / "calib", "-o", "once more.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "once more.onnx").read_bytes()


def test_tune_keeps_what_the_clock_favours(made, command, monkeypatch, tmp_path):
    if not engine_state("openvino").startswith("ready"):
        pytest.skip("OpenVINO is not installed")
    really_time = tuning.quickest_times

    def rigged(models, image, threads):
        """OpenVINO is faster, and more so with the rewrite that it does not usually get."""
        assert all(time > 0 for time in really_time(models, probe_image((64, 64)), 1))
        rewritten = [all(node.op_type != "ConvTranspose" for node in graph.load(model).graph) for model in models]
        return [
            (9 if read_spec(model).engine == "ort" else 5) - bonus
            for model, bonus in zip(models, rewritten, strict=True)
        ]

    monkeypatch.setattr(tuning, "quickest_times", rigged)
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    assert "Chose openvino with winograd, transposed_to_subpixel" in command("build", made / "toy.onnx", "--tune").err
    assert all(node.op_type != "ConvTranspose" for node in graph.load(tmp_path / "models/toy.openvino-fp32.onnx").graph)
    assert (
        "Chose ort with"
        in command("build", made / "toy.onnx", "--tune", "--engine", "ort", "--calib", made / "calib").err
    )
    assert "Leave out --tune" in command("build", made / "toy.onnx", "--tune", "--engine", "trt", status=1).error
