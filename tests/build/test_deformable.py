import numpy as np
import onnx_ir as ir
import pytest

from ct_deploy import DeployError, Detector
from ct_deploy.build import graph
from ct_deploy.build.builder import build
from ct_deploy.build.passes.deformable import deformable_to_gathers, deformable_to_grid_sample
from ct_deploy.runtime.engines.ort import has_deform_conv, new_session
from tests.support.helpers import lit


@pytest.mark.parametrize("lowering", [None, deformable_to_gathers, deformable_to_grid_sample])
@pytest.mark.parametrize("sides", [(5, 7), (1, 1)])
def test_fractional_and_outside_offsets_agree_with_torchvision(lowering, sides):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    random = np.random.default_rng(0)
    shapes = (2, 4, *sides), (3, 4, 3, 3), (2, 18, *sides), (3,), (2, 9, *sides)
    features, weight, offsets, bias, mask = (random.normal(0, 2, shape).astype(np.float32) for shape in shapes)
    offsets[0, :6] = offsets[0, :6].round()
    images = ir.val("images", ir.DataType.FLOAT, ["n", 4, "h", "w"])
    body = ir.Graph([images], [], nodes=[], opset_imports={"": 20}, name="test")
    body.outputs.append(graph.Writer(body).DeformConv(images, weight, offsets, bias, mask, pads=(1, 1, 1, 1)))
    model = graph.apply(graph.tidy(ir.Model(body, ir_version=10)), [lowering] if lowering else [])
    assert ("DeformConv" in {node.op_type for node in body}) == (lowering is None)
    [found] = new_session(graph.serialised(model), 1).run(None, {"images": features})
    tensors = [torch.from_numpy(array) for array in (features, offsets, weight, bias)]
    np.testing.assert_allclose(found, ops.deform_conv2d(*tensors, padding=1, mask=torch.from_numpy(mask)), atol=1e-3)


def test_every_onnx_runtime_runs_deformable_convolution_if_need_be_after_a_build(made, tmp_path):
    model = graph.load(made / "lamp1.onnx")
    conv, op = next(node for node in model.graph if node.name == "heads.heatmap.0"), graph.Writer(model.graph)
    offsets = op.Conv(conv.inputs[0], np.zeros((18, 4, 1, 1), np.float32), np.float32([0, 1] * 9))  # one cell right
    graph.replace(conv.outputs[0], op.DeformConv(*conv.inputs[:2], offsets, pads=(1, 1, 1, 1), name="deformable"))
    path = tmp_path / "m.onnx"
    path.write_bytes(graph.serialised(graph.tidy(model)))
    if not has_deform_conv():
        with pytest.raises(DeployError, match="ct-deploy build"):
            Detector(path)
    with Detector(build(path, tmp_path / "built.onnx")) as detector:
        assert detector.detect(lit((64, 64), (5, 5))).boxes.tolist() == [[10, 18, 26, 26]]
