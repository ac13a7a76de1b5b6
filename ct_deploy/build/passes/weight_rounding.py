"""A convolution's weights as 8-bit integers."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from ct_deploy.build.calibration import Activation
from ct_deploy.build.graph import ints, weights_of


@dataclass(frozen=True)
class RoundedWeights:
    steps: NDArray[np.int8]
    scales: NDArray[np.float32]
    """One for each output channel."""
    bias: NDArray[np.float32]


def round_weights(
    conv: ir.Node, source: Activation, source_scale: np.float32, limit: int, scale_type: DTypeLike = np.float32
) -> RoundedWeights:
    """Symmetric steps from -limit to limit, for a layer whose input is `source`, quantised with `source_scale`."""
    weights = weights_of(conv)
    assert weights is not None
    weight, bias = (array.astype(np.float32) for array in weights)
    transposed = conv.op_type == "ConvTranspose"
    weight = weight.swapaxes(0, 1) if transposed else weight
    # A channel whose weights are nearly 0 still needs a scale at which its bias fits in 32 bits.
    scales = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / limit, np.abs(bias) / source_scale / 2**30)
    scales = np.maximum(scales, max(1e-20, np.finfo(scale_type).tiny)).astype(scale_type).astype(np.float32)
    steps = _round_kernels(weight / scales[:, None, None, None], limit)
    # Rounding shifts each output by its error times the mean input, which the bias can take back.
    error = (steps * scales[:, None, None, None] - weight).sum(axis=(2, 3))
    means = source.channel_means.reshape(-1, weight.shape[1])  # a row for each group
    shift = (error * np.repeat(means, len(weight) // len(means), axis=0)).sum(axis=1)
    if transposed:  # each output meets only some of the taps
        steps, shift = steps.swapaxes(0, 1), shift / math.prod(ints(conv, "strides", (1, 1)))
    return RoundedWeights(steps.astype(np.int8), scales, (bias - shift).astype(np.float32))


def _round_kernels(exact: NDArray[np.float32], limit: int) -> NDArray[np.float32]:
    """Round so that each kernel's errors sum to about 0, by taking its closest calls the other way.

    Neighbouring inputs are alike, so the errors then cancel. This is worth more than an eighth bit.
    """
    taps = exact.reshape(-1, exact[0, 0].size)
    steps = taps.round()
    shortfall = (taps - steps).sum(axis=1, keepdims=True).round()
    direction = np.sign(shortfall)
    closeness = np.where(np.abs(steps + direction) <= limit, (taps - steps) * direction, -1)
    rank = (-closeness).argsort(axis=1, kind="stable").argsort(axis=1)
    return (steps + direction * ((rank < np.abs(shortfall)) & (closeness > 0))).reshape(exact.shape)
