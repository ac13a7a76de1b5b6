"""Which passes make a model for each engine and precision."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from ct_deploy.build.calibration import Calibration
from ct_deploy.build.graph import Pass, tidy
from ct_deploy.build.lowering import layers_with_integer_kernels, lowerable_layers
from ct_deploy.build.passes.channels_last_heads import finish_heads_channels_last
from ct_deploy.build.passes.deformable import deformable_to_grid_sample, runnable_here
from ct_deploy.build.passes.half import layers_that_fit_half, to_half
from ct_deploy.build.passes.int8_cpu import quantise_for_cpu
from ct_deploy.build.passes.int8_tensorrt import quantise_for_tensorrt
from ct_deploy.build.passes.integer_stem import pad_stem_bytes, stem_on_bytes
from ct_deploy.build.passes.overflow_flag import flag_overflow
from ct_deploy.build.passes.plain_shapes import plain_shapes
from ct_deploy.build.passes.subpixel import transposed_to_subpixel
from ct_deploy.build.passes.winograd import winograd
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import Spec


@dataclass(frozen=True)
class Lowering:
    layers: Callable[[ir.Model, Calibration], list[str]]
    """Those that may take the lower precision."""
    apply: Callable[[ir.Model, Calibration, Collection[str]], None]


@dataclass(frozen=True)
class Recipe:
    """Its rewrites keep the function, up to rounding."""

    required: Sequence[Pass]
    optional: Mapping[Pass, bool] = field(default_factory=dict)
    """Those for speed alone, in their order, and whether each paid in the profiles. `--tune` tries both ways."""
    lowering: Lowering | None = None


@dataclass(frozen=True)
class Candidate:
    """One way to build a model."""

    spec: Spec
    rewrites: Sequence[Pass]

    @staticmethod
    def usual(spec: Spec) -> "Candidate":
        recipe = recipe_for(str(spec.engine), spec.precision)
        return Candidate(spec, [*recipe.required, *(one for one, pays in recipe.optional.items() if pays)])

    def describe(self) -> str:
        optional = recipe_for(str(self.spec.engine), self.spec.precision).optional
        names = [one.__name__ for one in self.rewrites if one in optional]
        return f"{self.spec.engine} with {', '.join(names) or 'no rewrite'}"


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
    ("ort", "fp32"): Recipe([runnable_here], {winograd: True, transposed_to_subpixel: True}),
    ("ort", "int8"): Recipe(
        [runnable_here],
        {transposed_to_subpixel: True, stem_on_bytes: True, finish_heads_channels_last: True},
        Lowering(lambda model, _: lowerable_layers(model), quantise_for_cpu),
    ),
    ("openvino", "fp32"): Recipe([runnable_here], {winograd: True, transposed_to_subpixel: False}),
    ("openvino", "int8"): Recipe(
        [runnable_here],
        {pad_stem_bytes: True, finish_heads_channels_last: False},
        Lowering(layers_with_integer_kernels, partial(quantise_for_cpu, raw_bytes=False)),
    ),
    ("trt", "fp32"): Recipe(_FOR_TENSORRT),
    ("trt", "fp16"): Recipe(
        [*_FOR_TENSORRT, flag_overflow], {}, Lowering(_half_layers, lambda model, _, layers: to_half(model, layers))
    ),
    ("trt", "int8"): Recipe([*_FOR_TENSORRT, flag_overflow], {}, Lowering(_tensorrt_int8_layers, _int8_over_half)),
}


def recipe_for(engine: str, precision: str) -> Recipe:
    if (engine, precision) not in RECIPES:
        choices = ", ".join(" ".join(key) for key in RECIPES)
        raise DeployError(f"There is no {precision} build for the engine {engine}. Choose from: {choices}.")
    return RECIPES[engine, precision]
