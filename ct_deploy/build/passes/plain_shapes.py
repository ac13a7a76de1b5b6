"""Shape in the form that every TensorRT reads."""

import onnx_ir as ir

from ct_deploy.build.graph import Writer, operand, replace


def plain_shapes(model: ir.Model) -> None:
    """Older parsers ignore Shape's `start` and `end`, and NVIDIA allows nothing but a Cast to read a uint8 input."""
    op, images = Writer(model.graph), model.graph.inputs[0]
    cast = next(node for node in images.consumers() if node.op_type == "Cast")
    for node in [node for node in model.graph if node.op_type == "Shape"]:
        whole = op.Shape(cast.outputs[0] if operand(node) is images else operand(node))
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 8)  # no rank is higher
        replace(node.outputs[0], op.Slice(whole, [start], [end]) if node.attributes else whole)
