"""What export needs from a network of any family."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ct_deploy.runtime.errors import DeployError

COARSEST_STRIDE = 128
"""Of any family's maps."""

Maps: TypeAlias = dict[str, Tensor]
Candidates: TypeAlias = tuple[Tensor, Tensor, Tensor]
"""Boxes (N, K, 4) in canvas pixels, falling scores (N, K) and int32 labels (N, K). Padding scores 0."""


@dataclass(frozen=True)
class Normalisation:
    """What a network expects of pixels from 0 to 255. `mean` and `std` are in the order that it sees."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rgb: bool

    @staticmethod
    def of_unit(mean: tuple[float, ...], std: tuple[float, ...], rgb: bool) -> "Normalisation":
        """From numbers for pixels from 0 to 1."""
        return Normalisation(tuple(255 * level for level in mean), tuple(255 * level for level in std), rgb)

    @staticmethod
    def as_typed(mean: tuple[float, ...], std: tuple[float, ...], rgb: bool) -> "Normalisation":
        """From a user's numbers. They are for pixels from 0 to 1 if all of them are below 1."""
        if len(mean) != 3 or len(std) != 3 or not all(0 < level < 1e6 for level in std) or not math.isfinite(sum(mean)):
            raise DeployError("A mean and a std are three numbers each, and the std's are above 0. Check both.")
        if max(mean) < 1 and max(std) == 1:
            raise DeployError(
                "With a std of 1, it is unclear whether the network sees pixels from 0 to 1 or to 255. For 0 to 1, "
                "multiply the mean and the std by 255. For 0 to 255, give a std of 1.000001."
            )
        return Normalisation.of_unit(mean, std, rgb) if max(*mean, *std) < 1 else Normalisation(mean, std, rgb)

    @property
    def mean_colour(self) -> tuple[int, int, int]:
        """Blue, green and red, in whole levels."""
        blue, green, red = (min(max(round(level), 0), 255) for level in (self.mean[::-1] if self.rgb else self.mean))
        return blue, green, red


IMAGENET = Normalisation.of_unit((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), rgb=True)


class Network(nn.Module):
    """`forward` turns normalised images (N, 3, H, W) into named dense maps, and `decode` turns those into boxes."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalisation: Normalisation) -> None:
        super().__init__()
        self.set_normalisation(normalisation)

    def set_normalisation(self, normalisation: Normalisation) -> None:
        self.normalisation = normalisation
        for name, values in ("mean", normalisation.mean), ("std", normalisation.std):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1), persistent=False)

    def normalise(self, canvases: Tensor) -> Tensor:
        """uint8 BGR canvases (N, H, W, 3) as the input of `forward`."""
        images = canvases.float().permute(0, 3, 1, 2)  # TensorRT takes no operator but a cast on uint8
        if self.normalisation.rgb:
            images = images.index_select(1, torch.tensor([2, 1, 0], device=images.device))
        return (images - self.mean) / self.std

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        raise NotImplementedError
