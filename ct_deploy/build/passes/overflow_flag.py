"""Make an overflow visible. What TopK does with NaN is undefined, so boxes could otherwise just go missing."""

import numpy as np
import onnx_ir as ir

from ct_deploy.build.graph import Writer, dense_maps, replace


def flag_overflow(model: ir.Model) -> None:
    """Every score becomes -1 if a dense map holds NaN or infinity. A comparison, since an engine may fold `0 * x`."""
    op = Writer(model.graph)
    for dense in dense_maps(model):
        finite = op.Less(op.Abs(op.ReduceSum(dense, keepdims=0)), np.float32(1e30))
        scores = model.graph.outputs[1]
        flagged = op.Where(finite, np.float32(0), np.float32(-1))
        replace(scores, flagged)
        choice = flagged.producer()
        assert choice is not None
        choice.replace_input_with(1, scores)  # only now, or `replace` would have redirected this use too
