"""Fix a model's canvas."""

import onnx_ir as ir

from ct_deploy.runtime.framing import Size


def fix_canvas(model: ir.Model, canvas: Size) -> None:
    """The batch stays free. Engines fold the arithmetic on shapes themselves."""
    model.graph.inputs[0].shape = ir.Shape(["batch", canvas[1], canvas[0], 3])
