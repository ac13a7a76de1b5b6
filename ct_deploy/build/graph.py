"""What passes need to read and rewrite a graph, on top of onnx-ir."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.spec import METADATA_KEY, Spec

Pass: TypeAlias = Callable[[ir.Model], None]

MAPS_KEY = "ct_deploy.dense_maps"
"""Metadata: the names of the network's dense outputs. The decode is all that follows from them."""
TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)
CONVOLUTIONS = ("Conv", "ConvTranspose")


class Writer:
    """Adds operators to a graph: `Writer(graph).Relu(x)`. Arrays and lists among the inputs become constants.

    Nodes go to the end of the graph; `tidy` sorts them.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: Any, name: str | None = None, **attributes: Any) -> ir.Value:
            values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
            node = ir.node(op_type, values, attributes, name=name)
            node.outputs[0].name = self._new_name(op_type.lower())
            self._graph.append(node)
            return node.outputs[0]

        return add

    def constant(self, values: Any) -> ir.Value:
        if isinstance(values, ir.LazyTensor):
            return self._initializer(values)
        array = np.asarray(values, order="C")
        if array.dtype.kind == "i" and not isinstance(values, np.ndarray | np.generic):
            array = array.astype(np.int64)  # numpy 1 on Windows would choose int32
        return self._initializer(ir.tensor(array))

    def _initializer(self, tensor: Any) -> ir.Value:
        value = ir.val(self._new_name("constant"), tensor.dtype, list(tensor.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _new_name(self, stem: str) -> str:
        meta = self._graph.meta
        if "taken" not in meta:
            meta["taken"] = set(ir.convenience.create_value_mapping(self._graph))
        number = len(meta["taken"])
        while (name := f"{stem}_{number}") in meta["taken"]:
            number += 1
        meta["taken"].add(name)
        return name


def apply(model: ir.Model, passes: Iterable[Pass]) -> ir.Model:
    for run in passes:
        run(model)
        tidy(model)
    return model


def tidy(model: ir.Model) -> ir.Model:
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return model


def replace(old: ir.Value, new: ir.Value) -> None:
    """Let `new` take the place and the name of `old`, which must not be among its ancestors."""
    old.name, new.name = new.name, old.name
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None, f"{node.op_type} has no input {index}"
    return value


def constant(node: ir.Node, index: int) -> NDArray[Any] | None:
    """The node's input as an array, if it is there and is a constant."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in op_types else None


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = value.consumers()
    alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if alone and readers[0].op_type in op_types else None


def activated(node: ir.Node) -> ir.Value:
    """The node's result after its ReLU, if it has one to itself. Engines fuse the two."""
    return (sole_reader(node.outputs[0], "Relu") or node).outputs[0]


def is_residual(node: ir.Node) -> bool:
    """Whether it adds a convolution's result to another map."""
    operands = [value for value in node.inputs if value is not None and value.producer() is not None]
    return node.op_type == "Add" and len(operands) == 2 and any(made_by(value, *CONVOLUTIONS) for value in operands)


def ints(node: ir.Node, attribute: str, default: Sequence[int] = ()) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints(attribute, default))


def weights_of(conv: ir.Node) -> tuple[NDArray[np.float32], NDArray[np.float32]] | None:
    """The weight and the bias (zeros if it has none) of a 2-D convolution, if they are constants."""
    weight = constant(conv, 1) if conv.op_type in CONVOLUTIONS else None
    if weight is None or weight.ndim != 4:
        return None
    if len(conv.inputs) > 2 and conv.inputs[2] is not None:
        bias = constant(conv, 2)
        return None if bias is None else (weight, bias)
    outputs = weight.shape[0] if conv.op_type == "Conv" else weight.shape[1] * conv.attributes.get_int("group", 1)
    return weight, np.zeros(outputs, weight.dtype)


def is_plain(conv: ir.Node) -> bool:
    """One group, no dilation, and pads that are written out."""
    return (
        conv.attributes.get_int("group", 1) == 1
        and ints(conv, "dilations", (1, 1)) == (1, 1)
        and conv.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    )


def dense_maps(model: ir.Model) -> list[ir.Value]:
    names = json.loads(model.metadata_props[MAPS_KEY])
    return [value for node in model.graph for value in node.outputs if value.name in names]


def decode_nodes(model: ir.Model) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = [node for value in dense_maps(model) for node in value.consumers()]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(node.successors())
    return found


def fix_batch(model: ir.Model, batch: int) -> None:
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([batch, *value.shape[1:]])


def load(path: Path) -> ir.Model:
    try:
        model = ir.from_proto(onnx.load_model(path, "protobuf", load_external_data=False))
    except Exception as error:  # protobuf's errors share no narrower base
        raise DeployError(f"{path} is not a whole ONNX model ({first_line(error)}). Export it again.") from error
    if MAPS_KEY not in model.metadata_props:
        raise DeployError(f"{path} does not say where its decode begins, so another tool changed it. Export it again.")
    return model


def serialised(model: ir.Model, spec: Spec | None = None) -> bytes:
    if spec is not None:
        model.metadata_props[METADATA_KEY] = spec.to_json()
    return ir.to_proto(model).SerializeToString()


def save(model: ir.Model, spec: Spec, path: Path) -> None:
    """`serialised` to a file, one weight at a time: at once, it holds a large network three more times."""
    shell = model.clone()
    weights = list(shell.graph.initializers.values())
    shell.graph.initializers.clear()
    shell.metadata_props[METADATA_KEY] = spec.to_json()
    proto = ir.to_proto(shell)

    def graph_parts() -> Iterator[bytes]:  # protobuf reads messages that follow each other as one
        yield nodes
        for weight in weights:
            assert weight.const_value is not None
            tensor = ir.to_proto(weight.const_value)
            tensor.name = str(weight.name)
            yield onnx.GraphProto(initializer=[tensor]).SerializeToString()

    nodes = proto.graph.SerializeToString()
    proto.ClearField("graph")
    with path.open("wb") as file:
        size = sum(map(len, graph_parts()))
        shifts = range(0, size.bit_length(), 7)
        length = bytes(size >> shift & 0x7F | 0x80 * (shift != shifts[-1]) for shift in shifts)  # as a varint
        file.write(bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2]) + length)
        file.writelines(graph_parts())
        file.write(proto.SerializeToString())
