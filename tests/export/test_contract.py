"""Every family, through export and every kind of build."""

import numpy as np
import pytest
import torch

from ct_deploy import Detector
from ct_deploy.build import graph, probe_record
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export.exporter import export, write_model
from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.detections import from_outputs
from ct_deploy.runtime.reporter import SILENT
from tests.support import loops
from tests.support.helpers import assert_matches_upstream, run_raw
from tests.support.relatives import OURS, THEIRS, write_checkpoint

SIZE = (150, 101)


@torch.no_grad()
def decoded_by_loops(checkpoint, image):
    network, spec = load_checkpoint(checkpoint)
    canvas, placement = spec.framing.frame(image)
    maps = network(network.normalise(torch.from_numpy(canvas)))
    maps = {name: dense[0].double().numpy() for name, dense in maps.items()}
    found = loops.best(loops.DECODES[spec.family](maps, placement.corner, placement.scaled), None)
    scores, labels, boxes = zip(*found, strict=True)
    return {"boxes": placement.to_image(np.array(boxes)), "scores": scores, "labels": labels}


@pytest.mark.parametrize("family", [*THEIRS, *OURS])
def test_the_contract(family, made, tmp_path):
    checkpoint, images = write_checkpoint(family, tmp_path / "m.pth"), [probe_image(SIZE, seed) for seed in (5, 6)]
    model = export(checkpoint, tmp_path / "m.onnx")
    with Detector(model) as detector:
        spec, (boxes, scores, labels) = detector.spec, run_raw(detector, images)
        assert spec.family == family
        assert (boxes.shape, scores.shape, labels.shape) == ((2, spec.top_k, 4), *[(2, spec.top_k)] * 2)
        assert (boxes.dtype, scores.dtype, labels.dtype) == (np.float32, np.float32, np.int32)
        assert (np.diff(scores) <= 0).all()
        assert 0 <= scores.min() <= scores.max() <= 1
        np.testing.assert_allclose(run_raw(detector, images[1:])[1], scores[1:], atol=1e-4)
        found = detector.detect(images[1], 0)
        assert len(found) >= 5
        assert_matches_upstream(found, decoded_by_loops(checkpoint, images[1]), SIZE)
        middle = float(np.median(found.scores))
        assert detector.detect(images[1], middle).to_records() == found[found.scores >= middle].to_records()
        detector.detect(images[0][:1, :1], 0)  # its maps have fewer cells than there are candidates

    # Seeded weights have no clear objects, so they agree far less than trained ones.
    pictures = tmp_path / "pictures"
    pictures.mkdir()
    for path in sorted((made / "calib").iterdir())[:8]:
        (pictures / path.name).symlink_to(path)
    int8 = 25 if spec.suppression and spec.suppression.sigma else 65  # a box of several points needs all of them
    builds = [("ort", "int8", int8), ("openvino", "int8", int8), ("trt", "fp16", 90), ("trt", "int8", int8)]
    for engine, precision, least in builds:
        if engine == "trt":
            pytest.importorskip("tensorrt_rtx")
        options = BuildOptions(engine, precision, (128, 128), calib=pictures, min_agreement=least)
        verdict = read_spec(
            build(model, tmp_path / f"{precision}.{'plan' if engine == 'trt' else 'onnx'}", options)
        ).verdict
        assert verdict.lowered_share > 0.6
        assert verdict.value < 100


def test_group_norm_survives_fp16(tmp_path, monkeypatch):
    """The squares of these towers' values are far past FP16's largest number.

    No score reaches the config's floor either, as with a trained model on made-up pictures. Both checks still compare.
    """
    container = torch.load(write_checkpoint("fcos", tmp_path / "m.pth"))
    for key, tensor in container["state_dict"].items():
        if "_convs.0.conv" in key and key.startswith("bbox_head"):
            tensor *= 1000
    container["state_dict"]["bbox_head.conv_cls.bias"] -= 10
    torch.save(container, tmp_path / "m.pth")
    options = BuildOptions("trt", prepare_only=True, min_agreement=97)
    built = build(export(tmp_path / "m.pth", tmp_path / "m.onnx", top_k=7), tmp_path / "half.onnx", options)
    assert (read_spec(built).top_k, read_spec(built).suppression.most) == (200, 7)
    assert read_spec(built).verdict.value < 100
    assert not Detector(tmp_path / "m.onnx").detect(probe_image(SIZE), 0)
    really_detect = probe_record.detect_probes
    monkeypatch.setattr(probe_record, "detect_probes", lambda model, *_, **__: really_detect(model, "ort"))
    assert probe_record.judge_on_probes(built, built, None).value > 97  # as an engine on a GPU is checked
    towers = [node for node in graph.load(built).graph if node.op_type == "Conv" and "_tower" in node.name]
    assert [graph.constant(node, 1).dtype for node in towers] == [np.float16] * 20


@pytest.mark.parametrize("family", ["centripetalnet", "extremenet"])
@torch.no_grad()
def test_points_that_form_no_box_still_give_the_checks_something_to_compare(tmp_path, family):
    network, spec = load_checkpoint(write_checkpoint(family, tmp_path / "m.pth"))
    (network.heads["heatmap"] if family == "extremenet" else network.heads["tl_shift"].shift)[-1].bias.fill_(-12)
    canvas, placement = spec.framing.frame(probe_image(SIZE))
    maps = network(network.normalise(torch.from_numpy(canvas)))
    outputs = [output.numpy() for output in network.decode(maps, spec.top_k)]
    assert outputs[1].min() > 0
    assert not from_outputs(outputs, [placement], spec)[0]


def test_a_plateau_at_a_levels_cut_does_not_fail_the_proof(tmp_path):
    """The padding scores highest here, so which of its cells a level gives is arbitrary."""
    network, spec = load_checkpoint(write_checkpoint("foveabox", tmp_path / "m.pth"), Hints(size=(1024, 256)))
    network.heads["class_tower"][-1][0].weight.abs_().neg_()
    network.heads["class_tower"][-1][0].bias.fill_(1)
    network.heads["heatmap"].weight.abs_()
    assert read_spec(write_model(network, spec, tmp_path / "m.onnx", None, SILENT)).proof.boxes
