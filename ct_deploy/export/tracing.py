"""A network and its decode as one ONNX graph."""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn
from torch.export import Dim

from ct_deploy import __version__
from ct_deploy.build.graph import CONVOLUTIONS, MAPS_KEY, apply, operand
from ct_deploy.build.passes.batch_norm import fold_batch_norm
from ct_deploy.build.passes.canvas import fix_canvas
from ct_deploy.build.passes.input_scaling import fold_input_scaling
from ct_deploy.build.passes.sparse_heads import read_heads_at_peaks
from ct_deploy.networks.base import COARSEST_STRIDE, Network
from ct_deploy.runtime.engines.ort import import_onnxruntime
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.spec import INPUT, OUTPUTS, Spec

# The newest that TensorRT 10.3 parses.
OPSET = 20
IR_VERSION = 10

PASSES = [fold_batch_norm, fold_input_scaling, read_heads_at_peaks]


class Whole(nn.Module):
    """Canvases to boxes, scores and labels, followed by the dense maps, which mark where the decode begins."""

    def __init__(self, network: Network, top_k: int) -> None:
        super().__init__()
        self.network, self.top_k = network, top_k

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.network(self.network.normalise(images))
        return *self.network.decode(maps, self.top_k), *maps.values()


def trace(network: Network, spec: Spec) -> ir.Model:
    multiple, any_size = spec.framing.multiple, spec.any_size
    unit = math.lcm(multiple, COARSEST_STRIDE)
    # Sides that differ, and no map with a side of 1, or the tracer would assume as much of every input.
    width, height = (3 * unit, 2 * unit) if any_size or not spec.framing.canvas else spec.framing.canvas
    example = torch.zeros(2, height, width, 3, dtype=torch.uint8)
    sides = {1: multiple * Dim("rows"), 2: multiple * Dim("columns")} if any_size else {}
    with quiet(), torch.no_grad():
        maps = [f"{name}_map" for name in network(network.normalise(example[:1]))]
        try:
            program = torch.onnx.export(
                Whole(network, spec.top_k).eval(),
                (example,),
                dynamo=True,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=[*OUTPUTS, *maps],
                dynamic_shapes=({0: Dim("batch"), **sides},),
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = first_line(error.__cause__ or error)
            raise DeployError(
                f"PyTorch cannot trace the network ({reason}). Keep its forward to tensor operations."
            ) from error
        assert program is not None
        model = _simplified(program)
    _name_layers(model)
    for _ in maps:
        model.graph.outputs.pop()
    model.metadata_props.clear()
    model.metadata_props[MAPS_KEY] = json.dumps(maps)
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "ct-deploy", __version__
    apply(model, PASSES)
    _forget_inner_shapes(model)
    model.graph.inputs[0].shape = ir.Shape(["batch", "height", "width", 3])
    if spec.framing.canvas is not None:
        fix_canvas(model, spec.framing.canvas)
    return model


def _simplified(program: torch.onnx.ONNXProgram) -> ir.Model:
    """The optimisers see the kernels as inputs, since they would copy them many times over."""
    import_onnxruntime()  # before onnxsim does, with telemetry on
    import onnxsim

    graph, kernels = program.model.graph, {}
    for name, value in list(graph.initializers.items()):
        if value.const_value is not None and len(value.const_value.shape) == 4 and value.const_value.size > 3:
            kernels[name], value.const_value = value.const_value, None
            del graph.initializers[name]
            graph.inputs.append(value)
    program.optimize()
    # The exporter's notes hold stack traces, with paths on this machine.
    common.ClearMetadataAndDocStringPass()(program.model)
    model = ir.from_proto(onnxsim.simplify(program.model_proto)[0])
    while len(model.graph.inputs) > 1:
        value = model.graph.inputs.pop()
        value.const_value = kernels[str(value.name)]
        model.graph.register_initializer(value)
    return model


def _name_layers(model: ir.Model) -> None:
    """Name each convolution after its module, which is how the gate reports it."""
    for node in model.graph:
        if node.op_type in (*CONVOLUTIONS, "DeformConv"):
            node.name = str(operand(node, 1).name).removeprefix("network.").removesuffix(".weight")


def _forget_inner_shapes(model: ir.Model) -> None:
    """Later passes would outdate them, and engines infer their own."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.metadata_props.clear()


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns and logs about its own internals, none of which a user can act on."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
