"""Which passes make a model for each engine and precision."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ct_deploy.build.calibration import Calibration
from ct_deploy.build.graph import Pass, tidy
from ct_deploy.build.lowering import lowerable_layers
from ct_deploy.build.passes.channels_last_heads import finish_heads_channels_last
from ct_deploy.build.passes.deformable import deformable_to_grid_sample, runnable_here
from ct_deploy.build.passes.half import layers_that_fit_half, to_half
from ct_deploy.build.passes.int8_cpu import quantise_for_cpu
from ct_deploy.build.passes.int8_tensorrt import quantise_for_tensorrt
from ct_deploy.build.passes.integer_stem import stem_on_bytes
from ct_deploy.build.passes.overflow_flag import flag_overflow
from ct_deploy.build.passes.plain_shapes import plain_shapes
from ct_deploy.build.passes.subpixel import transposed_to_subpixel
from ct_deploy.runtime.errors import DeployError


@dataclass(frozen=True)
class Lowering:
    layers: Callable[[ir.Model, Calibration], list[str]]
    """Those that may take the lower precision."""
    apply: Callable[[ir.Model, Calibration, Collection[str]], None]


@dataclass(frozen=True)
class Recipe:
    rewrites: Sequence[Pass]
    """They keep the function, up to rounding."""
    lowering: Lowering | None = None


def _half_layers(model: ir.Model, calibration: Calibration) -> list[str]:
    fitting = layers_that_fit_half(model, calibration)
    return [layer for layer in lowerable_layers(model, transposed=True) if layer in fitting]


def _tensorrt_int8_layers(model: ir.Model, calibration: Calibration) -> list[str]:
    """Not the first, which gains little on three channels and loses the most accuracy.

    Nor transposed convolutions, on whose channel axis NVIDIA's tools and answers disagree.
    """
    fitting = layers_that_fit_half(model, calibration)
    return [layer for layer in lowerable_layers(model)[1:] if layer in fitting]


def _int8_over_half(model: ir.Model, calibration: Calibration, layers: Collection[str]) -> None:
    to_half(model, _half_layers(model, calibration))
    quantise_for_tensorrt(tidy(model), calibration, layers)


_FOR_TENSORRT = [deformable_to_grid_sample, plain_shapes]

RECIPES = {
    ("ort", "fp32"): Recipe([runnable_here, transposed_to_subpixel]),
    ("ort", "int8"): Recipe(
        [runnable_here, transposed_to_subpixel, stem_on_bytes, finish_heads_channels_last],
        Lowering(lambda model, _: lowerable_layers(model), quantise_for_cpu),
    ),
    ("trt", "fp32"): Recipe(_FOR_TENSORRT),
    ("trt", "fp16"): Recipe(
        [*_FOR_TENSORRT, flag_overflow], Lowering(_half_layers, lambda model, _, layers: to_half(model, layers))
    ),
    ("trt", "int8"): Recipe([*_FOR_TENSORRT, flag_overflow], Lowering(_tensorrt_int8_layers, _int8_over_half)),
}


def recipe_for(engine: str, precision: str) -> Recipe:
    if (engine, precision) not in RECIPES:
        choices = ", ".join(" ".join(key) for key in RECIPES)
        raise DeployError(f"There is no {precision} build for the engine {engine}. Choose from: {choices}.")
    return RECIPES[engine, precision]
