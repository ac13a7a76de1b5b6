"""Gaussian peaks, and the loss that goes with them. Lengths are in cells."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ct_deploy.training.families.objective import IGNORED


def draw_peak(
    plane: NDArray[np.float32], centre: NDArray[np.float64], radii: tuple[int, int]
) -> tuple[tuple[slice, slice], NDArray[np.float32]]:
    """Raise the plane to a Gaussian whose sigma is a sixth of its diameter. Return its window, and its values."""
    spans, factors = [], []
    for place, radius, length in zip(centre[::-1], radii[::-1], plane.shape, strict=True):
        cell = min(int(place), length - 1)
        spans.append(slice(max(cell - radius, 0), min(cell + radius + 1, length)))
        factors.append(np.exp(-0.5 * ((np.r_[spans[-1]] - cell) * 6 / (2 * radius + 1)) ** 2))
    window, gaussian = (spans[0], spans[1]), np.outer(*factors).astype(np.float32)
    plane[window] = np.maximum(plane[window], gaussian)
    return window, gaussian


def count_peaks(target: Tensor) -> Tensor:
    return (target == 1).sum().clamp(min=1)


def gaussian_focal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """With the exponents 2 and 4, per peak."""
    score = logits.sigmoid()
    at_peaks = (1 - score) ** 2 * functional.softplus(-logits)
    elsewhere = (1 - target) ** 4 * score**2 * functional.softplus(logits) * (target != IGNORED)
    return torch.where(target == 1, at_peaks, elsewhere).sum() / count_peaks(target)
