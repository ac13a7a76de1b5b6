"""Choosing the layers that run in the lower precision: all that can, as far as the gate allows."""

from collections.abc import Callable, Collection
from dataclasses import replace

import onnx_ir as ir

from ct_deploy.build.calibration import Calibration
from ct_deploy.build.graph import (
    CONVOLUTIONS,
    activated,
    constant,
    decode_nodes,
    dense_maps,
    is_plain,
    operand,
    weights_of,
)
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Verdict

LEAST_SHARE = 0.5  # below this, little of the speed is left and the name would mislead


def lowerable_layers(model: ir.Model, transposed: bool = False) -> list[str]:
    """The convolutions before the decode, except those that give the dense maps: rounded, those have plateaus."""
    fixed = decode_nodes(model) | {dense.producer() for dense in dense_maps(model)}
    kinds = CONVOLUTIONS if transposed else ("Conv",)
    return [str(node.name) for node in model.graph if node.op_type in kinds and node not in fixed and weights_of(node)]


def layers_with_integer_kernels(model: ir.Model, _: Calibration) -> list[str]:
    """For OpenVINO. A grouped transposed kernel has no axis of output channels to carry their scales."""
    grouped = {node.name for node in model.graph if node.op_type == "ConvTranspose" and not is_plain(node)}
    return [layer for layer in lowerable_layers(model, transposed=True) if layer not in grouped]


def multiplications(model: ir.Model, calibration: Calibration) -> dict[str, float]:
    """For each convolution before the decode, per image."""
    counts = {}
    for node in model.graph:
        if node.op_type in CONVOLUTIONS and activated(node).name in calibration and (weights := weights_of(node)):
            counted = activated(node) if node.op_type == "Conv" else operand(node)
            counts[str(node.name)] = weights[0].size * calibration[counted.name].cells
        elif node.op_type == "DeformConv" and (weight := constant(node, 1)) is not None:
            beside = calibration.get(operand(node).name)  # known from the convolution that steers it
            counts[str(node.name)] = weight.size * beside.cells if beside else 0
    return counts


def lower_until_passing(
    layers: list[str],
    costs: dict[str, float],
    judge: Callable[[Collection[str]], Verdict],
    harm: Callable[[str], float],
    reporter: Reporter,
) -> Verdict:
    """Try all `layers`, then leave out the 1, 2, 3, 4, 6, 9... most harmful."""
    ranked: list[str] = []
    kept_back = 0
    best: Verdict | None = None
    while True:
        lowered = [layer for layer in layers if layer not in ranked[:kept_back]]
        share = sum(costs[layer] for layer in lowered) / sum(costs.values())
        if share < LEAST_SHARE:
            raise _refusal(best, share)
        verdict = replace(judge(lowered), lowered_share=share, float_layers=tuple(ranked[:kept_back]))
        if verdict.passed:
            return verdict
        reporter.note(f"With {share:.0%} of the arithmetic lowered, not good enough: {verdict.describe()}")
        best = verdict if best is None or verdict.value > best.value else best
        if not ranked:
            harms = {layer: harm(layer) for layer in reporter.track(layers, "Finding sensitive layers", len(layers))}
            ranked = sorted(layers, key=lambda layer: -harms[layer])
        kept_back += max(1, kept_back // 2)


def _refusal(best: Verdict | None, share: float) -> DeployError:
    if best is None:
        return DeployError(
            f"No model was written: only {share:.0%} of the arithmetic can take this precision. Use --precision fp32."
        )
    limit = "--max-drop" if best.measure == "ap" else "--min-agreement"
    return DeployError(
        f"No model was written: even with its most sensitive layers in float, the best had {best.describe()}. "
        f"Calibrate on more varied images, use --precision fp32 (or fp16 for trt), or accept the loss with {limit}."
    )
