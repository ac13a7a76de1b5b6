"""What someone would deploy without ct-deploy. Each peer gets the same framing, and its best documented settings."""

import os
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ct_deploy.export.tracing import OPSET, quiet
from ct_deploy.measure.racing import race
from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.detections import Detections, from_outputs
from ct_deploy.runtime.engines.openvino import import_openvino
from ct_deploy.runtime.engines.ort import import_onnxruntime
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.spec import Spec

Contender = Callable[[Pixels], Detections]
Runner = Callable[[Pixels], Sequence[NDArray[Any]]]

# Without VNNI, 8-bit weights overflow the kernels' sums. Both peers document 7-bit ones as the cure.
_SATURATES = not torch.cpu._is_vnni_supported()


def median_times(
    contenders: dict[str, Contender], frames: Sequence[Pixels], rounds: int, calls: int = 3
) -> dict[str, float]:
    times = race(list(contenders.values()), frames, rounds, calls)
    return dict(zip(contenders, map(statistics.median, times), strict=True))


class Plain(nn.Module):
    """The network with the decode that CenterNet's frameworks use: dense heads, a sigmoid, `pooled == heat`."""

    def __init__(self, network: Assembly, top_k: int) -> None:
        super().__init__()
        self.network, self.top_k = network, top_k

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.decode(self.network(self.network.normalise(images)))

    def decode(self, maps: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        heat = maps["heatmap"].sigmoid()
        height, width = heat.shape[2:]
        scores, places = (heat * (functional.max_pool2d(heat, 3, 1, 1) == heat)).flatten(1).topk(self.top_k)
        cells = places % (height * width)
        size, offset = (
            maps[name].flatten(2).gather(2, cells[:, None].expand(-1, 2, -1)) for name in ("size", "offset")
        )
        centres = torch.stack([cells % width, cells // width], dim=1) + offset
        boxes = self.network.head.stride * torch.cat([centres - size / 2, centres + size / 2], dim=1)
        return boxes.transpose(1, 2), scores, places // (height * width)


def framed(run: Runner, spec: Spec, threshold: float = 0) -> Contender:
    def detect(image: Pixels) -> Detections:
        canvas, placement = spec.framing.frame(image)
        return from_outputs(run(canvas), [placement], spec, threshold)[0]

    return detect


def eager(plain: nn.Module, threads: int) -> Runner:
    plain.to(memory_format=torch.channels_last)

    def run(canvas: Pixels) -> list[NDArray[Any]]:
        torch.set_num_threads(threads)
        with torch.inference_mode():
            return [output.numpy() for output in plain(torch.from_numpy(canvas))]

    return run


def export_plain(plain: Plain, canvas: Pixels, path: Path) -> None:
    """With static shapes, which is the fastest."""
    with quiet():
        example = (torch.from_numpy(canvas),)
        torch.onnx.export(plain.eval(), example, path, opset_version=OPSET, external_data=False, verbose=False)


def quantise_stock(source: Path, canvases: Sequence[Pixels], path: Path) -> None:
    """ONNX Runtime's own recipe: pre-process, then Q/DQ with uint8 activations and per-channel int8 weights."""
    import_onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = iter([{"images": canvas} for canvas in canvases])

        def get_next(self) -> dict[str, Pixels] | None:
            return next(self.feeds, None)

    prepared = path.with_suffix(".prepared.onnx")
    with quiet():
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            path,
            Reader(),
            per_channel=True,
            reduce_range=_SATURATES,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )


def onnx_runtime(path: Path, threads: int) -> Runner:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Or its idle threads would take the cores from the next contender. It still spins within a run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda canvas: session.run(None, {"images": np.ascontiguousarray(canvas)})


def quantise_nncf(source: Path, canvases: Sequence[Pixels], path: Path) -> None:
    """NNCF's post-training quantisation with its defaults, whose preset is the one for performance."""
    openvino = import_openvino()
    os.environ["NNCF_CI"] = "1"  # no usage statistics
    import nncf

    cure = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE) if _SATURATES else None
    with quiet(), redirect_stdout(sys.stderr):
        model, images = openvino.Core().read_model(source), nncf.Dataset(canvases)
        model = nncf.quantize(model, images, subset_size=len(canvases), advanced_parameters=cure)
    openvino.save_model(model, path, compress_to_fp16=False)


def open_vino(path: Path, threads: int) -> Runner:
    """With the latency hint, one request, no copies, and its own choice of precision: bfloat16 where the CPU has it."""
    core = import_openvino().Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(path), "CPU", settings).create_infer_request()
    return lambda canvas: request.infer([canvas], share_inputs=True).to_tuple()
