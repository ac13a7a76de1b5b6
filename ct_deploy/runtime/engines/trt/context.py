"""One execution context on its own lane."""

from typing import Any

import numpy as np

from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.cuda.lane import Lane
from ct_deploy.runtime.engines import Outputs
from ct_deploy.runtime.engines.trt.library import is_rtx, take_error
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import INPUT, OUTPUTS, Profile

_ALIGNMENT = 256  # of a tensor's address


class Context:
    """One thread at a time uses it, with its GPU current."""

    def __init__(self, engine: Any, profile: Profile, top_k: int) -> None:
        self._context = engine.create_execution_context()
        if self._context is None:
            raise DeployError(f"TensorRT cannot make a context ({take_error()}). Free GPU memory, or lower `contexts`.")
        self._top_k = top_k
        self._shape: tuple[int, ...] = ()
        # The three outputs share one buffer, so that one copy brings them back.
        scores_bytes = -(-4 * profile.max_batch * top_k // _ALIGNMENT) * _ALIGNMENT
        self._offsets = (0, 4 * scores_bytes, 5 * scores_bytes)
        # With free shapes TensorRT-RTX starts on slow kernels and swaps them later, which a graph would prevent.
        capture = not is_rtx() or (profile.smallest == profile.largest and profile.max_batch == 1)
        self.lane = Lane(profile.max_batch * profile.largest[0] * profile.largest[1] * 3, 6 * scores_bytes, capture)
        addresses = self.lane.input_address, *(self.lane.output_address + offset for offset in self._offsets)
        if not all(map(self._context.set_tensor_address, (INPUT, *OUTPUTS), addresses)):
            self.close()
            raise DeployError(f"The plan lacks ct-deploy's tensors ({take_error()}). Build it again.")

    def run(self, batch: Batch) -> Outputs:
        if batch.shape != self._shape:
            self.lane.forget_graph()
            self._shape = ()
            if not self._context.set_input_shape(INPUT, batch.shape):
                raise DeployError(f"TensorRT refuses the shape {batch.shape} ({take_error()}). Build the plan again.")
            self._shape = batch.shape
        data, rows = self.lane.run(batch, self._enqueue), (batch.shape[0], self._top_k)
        return (
            np.ndarray((*rows, 4), np.float32, data, self._offsets[0]),
            np.ndarray(rows, np.float32, data, self._offsets[1]),
            np.ndarray(rows, np.int32, data, self._offsets[2]),
        )

    def close(self) -> None:
        self.lane.close()  # first, since its graph refers to the context's memory
        self._context = None

    def _enqueue(self, stream: int) -> None:
        if not self._context.execute_async_v3(stream):
            raise DeployError(f"TensorRT failed to run ({take_error()}). Check the GPU with nvidia-smi.")
