import cv2
import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from ct_deploy import DeployError, Detector
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export import exporter, tracing
from ct_deploy.export.proof import prove
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.reporter import SILENT
from tests.support.helpers import ROOT, assert_matches_upstream, run_raw


def by_the_fact_sheet(weights, image):
    """MMDetection's CenterNet from file to boxes, sharing no code with the product."""

    def conv(x, name, stride=1):
        weight = weights[f"{name}.weight"]
        return functional.conv2d(x, weight, weights.get(f"{name}.bias"), stride, weight.shape[2] // 2)

    def norm(x, name):
        return functional.batch_norm(
            x, *(weights[f"{name}.{p}"] for p in ("running_mean", "running_var", "weight", "bias"))
        )

    h, w = image.shape[:2]
    canvas = np.zeros(((h | 31) + 1, (w | 31) + 1, 3), np.float32)
    top, left = len(canvas) // 2 - h // 2, canvas.shape[1] // 2 - w // 2
    canvas[top : top + h, left : left + w] = image[..., ::-1]
    x = torch.tensor((canvas - (123.675, 116.28, 103.53)) / (58.395, 57.12, 57.375)).float().permute(2, 0, 1)[None]
    x = functional.max_pool2d(norm(conv(x, "backbone.conv1", 2), "backbone.bn1").relu(), 3, 2, 1)
    for block in (f"backbone.layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = norm(conv(norm(conv(x, f"{block}.conv1", stride), f"{block}.bn1").relu(), f"{block}.conv2"), f"{block}.bn2")
        x = (y + (norm(conv(x, f"{block}.downsample.0", 2), f"{block}.downsample.1") if stride == 2 else x)).relu()
    for index in range(6):
        name = f"neck.deconv_layers.{index}"
        x = (
            functional.conv_transpose2d(x, weights[f"{name}.conv.weight"], None, 2, 1)
            if index % 2
            else conv(x, f"{name}.conv")
        )
        x = norm(x, f"{name}.bn").relu()
    heat, size, offset = (
        conv(conv(x, f"bbox_head.{h}_head.0").relu(), f"bbox_head.{h}_head.2")[0] for h in ("heatmap", "wh", "offset")
    )
    scores, places = (heat.sigmoid() * (functional.max_pool2d(heat, 3, 1, 1) == heat)).flatten().topk(100)
    labels, rows, columns = torch.unravel_index(places, heat.shape)
    centres, reach = torch.stack([columns, rows]) + offset[:, rows, columns], size[:, rows, columns] / 2
    boxes = 4 * torch.cat([centres - reach, centres + reach]).T - torch.tensor([left, top] * 2)
    return {"boxes": boxes.tolist(), "scores": scores.tolist(), "labels": labels.tolist()}


def assert_faithful(model, weights, folder):
    with Detector(model) as detector:
        for path in sorted(folder.iterdir())[:6]:
            image = cv2.imread(str(path))
            assert_matches_upstream(detector.detect(path, 0), by_the_fact_sheet(weights, image), image.shape[1::-1])


def test_the_boxes_are_those_of_an_independent_implementation(made):
    assert_faithful(made / "toy.onnx", torch.load(made / "toy.pth")["state_dict"], made / "val")


@pytest.mark.parametrize("classes", [1, 20, 80])
def test_any_class_count_exports_with_no_flags(made, command, tmp_path, classes):
    container = torch.load(made / "toy.pth")
    weights = container["state_dict"]
    for key in "bbox_head.heatmap_head.2.weight", "bbox_head.heatmap_head.2.bias":
        weights[key] = weights[key][torch.arange(classes) % 3]
    weights["bbox_head.heatmap_head.2.bias"] -= torch.arange(classes) / 10
    torch.save(container, "many.pth")
    printed = command("export", "many.pth")
    assert "--classes FILE" in printed.err
    assert "of PyTorch" in printed.out
    assert "padded to the next multiple of 32" in printed.out
    assert_faithful(tmp_path / "models/many.onnx", weights, made / "val")


def test_options(made, command, tmp_path):
    (tmp_path / "names.txt").write_text("x\ny\nz")
    options = "--size", "96x64", "--top-k", 3840, "--classes", "names.txt", "--images", made / "val"
    command("export", made / "toy.pth", "-o", "out/m.onnx", *options)
    spec = read_spec("out/m.onnx")
    assert (spec.framing.canvas, spec.class_names, spec.proof.images) == ((96, 64), ("x", "y", "z"), 16)
    with Detector("out/m.onnx") as detector:
        assert run_raw(detector, np.zeros((3, 64, 96, 3), np.uint8))[0].shape == (3, 3840, 4)
    assert [side.dim_value for side in onnx.load("out/m.onnx").graph.input[0].type.tensor_type.shape.dim] == [
        0,
        64,
        96,
        3,
    ]


@pytest.mark.parametrize("name", ["toy.onnx", "toy-int8.onnx", "toy-fixed.onnx"])
def test_a_model_is_one_standard_file_that_tells_nothing_of_this_machine(made, name):
    model = onnx.load(made / name)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(opset.domain, opset.version) for opset in model.opset_import]) == (10, [("", 20)])
    assert {node.domain for node in model.graph.node} == {""}
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
        "images",
        "boxes",
        "scores",
        "labels",
    ]
    data = (made / name).read_bytes()
    assert not any(text.encode() in data for text in (str(ROOT), str(made), "site-packages"))


def test_only_the_heatmap_head_runs_densely(made):
    convolutions = [node.name for node in onnx.load(made / "toy.onnx").graph.node if node.op_type == "Conv"]
    assert [name for name in convolutions if name.startswith("heads")] == ["heads.heatmap.0", "heads.heatmap.2"]


@pytest.mark.parametrize(("head", "shift"), [("offset", 0.05), ("heatmap", 0.05)])
def test_the_proof_notices_a_small_difference(made, head, shift):
    network, _ = load_checkpoint(made / "toy.pth")
    images = sorted((made / "val").iterdir())[:2]
    assert prove(network, made / "toy.onnx", images, SILENT).box_difference < 0.01
    network.heads[head][2].bias += shift
    with pytest.raises(DeployError, match="differ from PyTorch"):
        prove(network, made / "toy.onnx", images, SILENT)


def test_a_failed_proof_keeps_the_earlier_file(made, tmp_path, monkeypatch):
    def trace_wrongly(network, spec):
        model = tracing.trace(network, spec)
        network.heads["size"], network.heads["offset"] = network.heads["offset"], network.heads["size"]
        return model

    monkeypatch.setattr(exporter, "trace", trace_wrongly)
    (tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(DeployError, match="No model was written"):
        exporter.export(made / "toy.pth", tmp_path / "m.onnx")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.onnx", "earlier")]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [(("--top-k", 5000), 1, "3840"), (("--size", "500x500"), 1, "512x512"), (("--size", "big"), 2, "512x288")],
)
def test_bad_options(made, command, options, status, message):
    assert message in command("export", made / "toy.pth", *options, status=status).error


def test_the_checkpoint_is_never_overwritten(made, command):
    assert "overwrite" in command("export", made / "toy.pth", "-o", made / "toy.pth", status=1).error
