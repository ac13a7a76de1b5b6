from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from ct_deploy import TritonModel, detect
from ct_deploy.build import graph
from ct_deploy.runtime.artifacts import plan_name, read_spec
from ct_deploy.runtime.engines.ort import new_session
from ct_deploy.runtime.spec import Profile
from tests.support.helpers import assert_same

TYPES = {"TYPE_UINT8": "tensor(uint8)", "TYPE_FP32": "tensor(float)", "TYPE_INT32": "tensor(int32)"}


def config_of(folder):
    """As the server's HTTP endpoint gives it. Parsing refuses a field or a value that the schema lacks."""
    parsed = text_format.Parse(Path(folder, "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    return json_format.MessageToDict(parsed, preserving_proto_field_name=True)


@pytest.mark.parametrize("model", ["toy", "toy-int8", "toy-fixed"])
def test_the_config_describes_the_graph_and_a_client_gets_the_same_boxes(made, command, model):
    command("triton", made / f"{model}.onnx", "-o", "repository")
    config, session = config_of(f"repository/{model}"), new_session(Path(f"repository/{model}/1/model.onnx"), 1)
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 8)
    for ours, real in zip(
        config["input"] + config["output"], session.get_inputs() + session.get_outputs(), strict=True
    ):
        assert (ours["name"], TYPES[ours["data_type"]]) == (real.name, real.type)
        assert [-1, *map(int, ours["dims"])] == [side if isinstance(side, int) else -1 for side in real.shape]
    served = TritonModel(config, lambda canvases: session.run(["boxes", "scores", "labels"], {"images": canvases}))
    assert_same(
        served.detect(made / "val/001.png", 0.05), detect(made / "val/001.png", made / f"{model}.onnx", threshold=0.05)
    )


@pytest.mark.parametrize(("most", "batch", "dims"), [(1, None, [1, 128, 160, 3]), (4, 4, [128, 160, 3])])
def test_a_plan(made, command, most, batch, dims):
    profile = Profile(*[(160, 128)] * 3, max_batch=most)
    spec = replace(read_spec(made / "toy-fixed.onnx"), engine="trt", profile=profile, plan="a TensorRT")
    Path("my toy.plan").write_text(plan_name(spec))  # only the spec is read
    command("triton", "my toy.plan", "-o", "repository")
    config = config_of("repository/my_toy")
    assert (config["platform"], config.get("max_batch_size")) == ("tensorrt_plan", batch)
    assert list(map(int, config["input"][0]["dims"])) == dims
    assert Path("repository/my_toy/1/model.plan").read_bytes() == Path("my toy.plan").read_bytes()


def test_names_stay_text_and_nothing_is_replaced(made, command):
    names = ('" } backend: "python\n\\', "猫", "\0")
    graph.save(graph.load(made / "toy.onnx"), replace(read_spec(made / "toy.onnx"), class_names=names), Path("m.onnx"))
    command("triton", "m.onnx", "-o", "repository")
    assert TritonModel(config_of("repository/m"), print).spec.class_names == names
    assert "exists" in command("triton", "m.onnx", "-o", "repository", status=1).error
    assert "letters" in command("triton", "m.onnx", "-o", "repository", "--name", "../m", status=1).error
    assert [path.name for path in Path("repository").iterdir()] == ["m"]
