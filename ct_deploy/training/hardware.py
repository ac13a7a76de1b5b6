"""Where a network learns, and how it is made to learn fast there."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ct_deploy.networks.base import Network
from ct_deploy.networks.blocks import DeformableConv
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.cuda.gpu import gpu_index
from ct_deploy.runtime.errors import DeployError


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    threads: int
    bfloat16: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def workers(self) -> int:
        """Processes that prepare batches."""
        return min(self.threads, 12) if self.on_gpu else 1 + self.threads // 8

    def describe(self) -> str:
        place = torch.cuda.get_device_name(self.device) if self.on_gpu else f"{self.threads} CPU threads"
        return f"{place}, in {'bfloat16' if self.bfloat16 else 'float32'}"

    def run(self, network: Network, crops: Tensor) -> dict[str, Tensor]:
        """The float32 maps for uint8 BGR crops (N, H, W, 3), from a network that `take` has moved here."""
        crops = crops.to(self.device, non_blocking=True)
        # `normalise` on whole rows, which stay channels last. By channel it takes a third of a small network's step.
        rows = (crops.flip(3) if network.normalisation.rgb else crops).flatten(2).float()
        mean, std = (levels.flatten().repeat(crops.shape[2]) for levels in (network.mean, network.std))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            maps = network(rows.sub_(mean).div_(std).view(crops.shape).permute(0, 3, 1, 2))
        return {name: dense.float() for name, dense in maps.items()}

    def take(self, network: nn.Module) -> None:
        """Move the network here, channels last."""
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for layer in network.modules():
            # The CPU's depthwise gradients take up to fifty times longer in bfloat16. DCN has no such kernel at all.
            depthwise = isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.groups > 1
            if isinstance(layer, DeformableConv) or (depthwise and not self.on_gpu):
                layer.forward = partial(_in_float32, layer)


def _in_float32(layer: nn.Module, features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return type(layer).forward(layer, features.float()).to(features.dtype)


@contextmanager
def hardware_for(device: str | None, threads: int | None, memory_cure: str) -> Iterator[Hardware]:
    """torch's thread count and random state are the caller's again afterwards."""
    gpu = (0 if torch.cuda.is_available() else None) if device is None else gpu_index(device)
    if gpu is not None and gpu >= torch.cuda.device_count():
        raise DeployError(f"PyTorch {torch.__version__} sees no GPU {device}. Check nvidia-smi, or use --device cpu.")
    if gpu is None:
        place, bfloat16 = torch.device("cpu"), torch.cpu._is_avx512_bf16_supported()  # elsewhere it is emulated
    else:
        place, bfloat16 = torch.device("cuda", gpu), torch.cuda.get_device_capability(gpu) >= (8, 0)
    hardware, before = Hardware(place, threads or usable_cpus(), bfloat16), torch.get_num_threads()
    torch.set_num_threads(hardware.threads)
    try:
        with torch.random.fork_rng([] if gpu is None else [gpu]):
            yield hardware
    except torch.OutOfMemoryError as error:
        raise DeployError(f"The GPU is out of memory. {memory_cure}.") from error
    except RuntimeError as error:  # torch has no narrower type for these
        if "DefaultCPUAllocator" in str(error):
            raise DeployError(f"Out of memory. {memory_cure}.") from error
        if re.search(r"shared memory|shm|DataLoader worker \(pid", str(error)):
            raise DeployError(
                "A process that prepares batches ran out of memory, or of shared memory. "
                "Use fewer --threads, or give the container a larger --shm-size."
            ) from error
        raise
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system and faulting them in again. For commands only."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(most_mappings, 0)
