"""What someone would run on a GPU without ct-deploy."""

import copy
import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.peers import Plain, Runner
from ct_deploy.build.compiling import parsed
from ct_deploy.export.tracing import OPSET, quiet
from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.cuda.gpu import checked, cudart
from ct_deploy.runtime.engines.trt.library import import_tensorrt, logger_for
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.spec import INPUT, OUTPUTS


class PlainHalf(Plain):
    """An FP16 network and an FP32 decode, on images that are already normalised."""

    def __init__(self, network: Assembly, top_k: int) -> None:
        super().__init__(copy.deepcopy(network).half(), top_k)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores, labels = self.decode(
            {name: dense.float() for name, dense in self.network(images.half()).items()}
        )
        return boxes, scores, labels.int()


def pytorch_half(network: Assembly, top_k: int) -> Runner:
    """Bytes go up, and all else happens on the GPU, channels-last, with cuDNN's fastest kernels."""
    torch.backends.cudnn.benchmark = True
    model = PlainHalf(network, top_k).cuda().to(memory_format=torch.channels_last)
    mean, std = network.mean.cuda(), network.std.cuda()

    @torch.inference_mode()
    def run(canvas: Pixels) -> list[NDArray[Any]]:
        images = torch.from_numpy(canvas).cuda().permute(0, 3, 1, 2)
        return [
            output.cpu().numpy()
            for output in model(((images.flip(1) if network.normalisation.rgb else images) - mean) / std)
        ]

    return run


@contextmanager
def plain_tensorrt(network: Assembly, top_k: int, canvas: Pixels, scratch: Path) -> Iterator[Runner]:
    """The usual loop: numpy normalises into pinned memory; copy, enqueue, copy, wait. The GPU must be current."""
    shape = (1, 3, *canvas.shape[1:3])
    with quiet():
        torch.onnx.export(
            PlainHalf(network, top_k).eval(),
            (torch.zeros(shape),),
            scratch / "plain.onnx",
            opset_version=OPSET,
            output_names=list(OUTPUTS),
            external_data=False,
            verbose=False,
        )
    trt, cuda = import_tensorrt(), cudart()
    with parsed((scratch / "plain.onnx").read_bytes()) as (builder, definition):
        plan = builder.build_serialized_network(definition, builder.create_builder_config())
    runtime = trt.Runtime(logger_for(trt))
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    context.set_input_shape(INPUT, shape)
    mean, scale = network.mean.numpy(), 1 / network.std.numpy()
    with ExitStack() as owned:
        stream = checked(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking))
        owned.callback(cuda.cudaStreamDestroy, stream)
        buffers = []
        kinds = [(shape, np.float32), ((1, top_k, 4), np.float32), ((1, top_k), np.float32), ((1, top_k), np.int32)]
        for name, (sides, dtype) in zip((INPUT, *OUTPUTS), kinds, strict=True):
            size = 4 * int(np.prod(sides))
            host, device = checked(cuda.cudaHostAlloc(size, cuda.cudaHostAllocDefault)), checked(cuda.cudaMalloc(size))
            owned.callback(cuda.cudaFreeHost, host)
            owned.callback(cuda.cudaFree, device)
            context.set_tensor_address(name, int(device))
            pinned = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(host)))
            buffers.append((pinned.view(dtype).reshape(sides), device))

        def run(canvas: Pixels) -> list[NDArray[Any]]:
            (images, address), *outputs = buffers
            np.subtract(
                (canvas[..., ::-1] if network.normalisation.rgb else canvas).transpose(0, 3, 1, 2), mean, out=images
            )
            images *= scale
            copies = cuda.cudaMemcpyKind
            cuda.cudaMemcpyAsync(address, images.ctypes.data, images.nbytes, copies.cudaMemcpyHostToDevice, stream)
            context.execute_async_v3(int(stream))
            for output, source in outputs:
                cuda.cudaMemcpyAsync(output.ctypes.data, source, output.nbytes, copies.cudaMemcpyDeviceToHost, stream)
            checked(cuda.cudaStreamSynchronize(stream))
            return [output for output, _ in outputs]

        yield run
