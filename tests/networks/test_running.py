import numpy as np
import torch

from ct_deploy.export.tracing import OPSET, quiet
from ct_deploy.networks.running import running_max
from ct_deploy.runtime.engines.ort import new_session


class BothWays(torch.nn.Module):
    def forward(self, dense):
        return running_max(dense, False), running_max(dense, True)


def test_one_exported_running_maximum_is_exact_at_any_width():
    example, sides = torch.zeros(2, 3, 5, 48), {2: torch.export.Dim("rows"), 3: 16 * torch.export.Dim("blocks")}
    with quiet():
        program = torch.onnx.export(BothWays(), (example,), opset_version=OPSET, dynamic_shapes=(sides,), verbose=False)
    session = new_session(program.model_proto.SerializeToString(), 1)
    for width in 16, 32, 1008:
        dense = np.random.default_rng(width).random((2, 3, 7, width), np.float32)
        forwards, backwards = session.run(None, {"dense": dense})
        np.testing.assert_array_equal(forwards, np.maximum.accumulate(dense, 3))
        np.testing.assert_array_equal(backwards, np.maximum.accumulate(dense[..., ::-1], 3)[..., ::-1])
