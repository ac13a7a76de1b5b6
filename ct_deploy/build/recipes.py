"""Which passes make a model for each engine and precision."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ct_deploy.build.calibration import Calibration
from ct_deploy.build.graph import Pass
from ct_deploy.build.passes.channels_last_heads import finish_heads_channels_last
from ct_deploy.build.passes.int8_cpu import quantise_for_cpu
from ct_deploy.build.passes.integer_stem import stem_on_bytes
from ct_deploy.build.passes.subpixel import transposed_to_subpixel
from ct_deploy.runtime.errors import DeployError


@dataclass(frozen=True)
class Recipe:
    rewrites: Sequence[Pass]
    """They keep the function, up to rounding."""
    lower: Callable[[ir.Model, Calibration, Collection[str]], None] | None = None
    """Puts the named layers in the lower precision."""


RECIPES = {
    ("ort", "fp32"): Recipe([transposed_to_subpixel]),
    ("ort", "int8"): Recipe([transposed_to_subpixel, stem_on_bytes, finish_heads_channels_last], quantise_for_cpu),
}


def recipe_for(engine: str, precision: str) -> Recipe:
    if (engine, precision) not in RECIPES:
        choices = ", ".join(" ".join(key) for key in RECIPES)
        raise DeployError(f"There is no {precision} build for the engine {engine}. Choose from: {choices}.")
    return RECIPES[engine, precision]
