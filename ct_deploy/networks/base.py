"""What export needs from a network of any family."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Normalisation:
    """What a network expects of pixels from 0 to 255. `mean` and `std` are in the order that it sees."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rgb: bool


class Network(nn.Module):
    """`forward` turns normalised images (N, 3, H, W) into named dense maps, and `decode` turns those into boxes."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalisation: Normalisation) -> None:
        super().__init__()
        self.rgb = normalisation.rgb
        for name, values in ("mean", normalisation.mean), ("std", normalisation.std):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1), persistent=False)

    def normalise(self, canvases: Tensor) -> Tensor:
        """uint8 BGR canvases (N, H, W, 3) as the input of `forward`."""
        images = canvases.float().permute(0, 3, 1, 2)  # TensorRT takes no operator but a cast on uint8
        if self.rgb:
            images = images.index_select(1, torch.tensor([2, 1, 0]))
        return (images - self.mean) / self.std

    def decode(self, maps: dict[str, Tensor], top_k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes (N, K, 4) in canvas pixels, falling scores (N, K) and int32 labels (N, K). Padding scores 0."""
        raise NotImplementedError
