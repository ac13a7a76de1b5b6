"""What flows into and out of each layer, on the user's images."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.graph import CONVOLUTIONS, Writer, activated, decode_nodes, is_residual, operand, serialised, tidy
from ct_deploy.runtime.engines.ort import new_session
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.spec import INPUT


@dataclass(frozen=True)
class Activation:
    low: float
    high: float
    channel_means: NDArray[np.float32]
    cells: float
    """The mean number of places in the map."""

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


Calibration: TypeAlias = dict[str | None, Activation]
"""By the tensor's name."""


def calibrate(model: ir.Model, canvases: Iterable[Pixels], threads: int) -> Calibration:
    """Statistics round every convolution and residual sum. The graph reduces them, so memory stays flat.

    Ranges are plain extremes: peaks are a detector's signal, and clipping them costs far more than it gains.
    """
    model = model.clone()
    decode = decode_nodes(model)
    watched: dict[ir.Value, None] = {}
    for node in model.graph:
        if node.op_type in CONVOLUTIONS and node not in decode:
            watched |= dict.fromkeys([operand(node), activated(node)])
        elif is_residual(node) and node not in decode:
            watched |= dict.fromkeys([operand(node, 0), operand(node, 1), activated(node)])
    op = Writer(model.graph)
    model.graph.outputs.clear()
    for value in watched:
        rows = op.Reshape(value, [0, 0, -1])
        summaries = (
            op.ReduceMin(rows, keepdims=0),
            op.ReduceMax(rows, keepdims=0),
            op.ReduceMean(rows, [0, 2], keepdims=0),
        )
        model.graph.outputs.extend([*summaries, op.Shape(rows, start=2)])
    names = [value.name for value in watched]
    session = new_session(serialised(tidy(model)), threads)
    runs = [session.run(None, {INPUT: canvas}) for canvas in canvases]
    found: Calibration = {}
    for index, name in enumerate(names):
        lows, highs, means, cells = (np.array([run[4 * index + part] for run in runs]) for part in range(4))
        if not np.isfinite(means).all():
            raise DeployError("The network gives NaN or infinity on these images. Export an earlier checkpoint.")
        found[name] = Activation(float(lows.min()), float(highs.max()), means.mean(axis=0), float(cells.mean()))
    return found
