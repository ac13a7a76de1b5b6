"""The spec that a build aims for, from the source's spec and the options."""

from dataclasses import replace
from pathlib import Path

from ct_deploy.build.options import FOR_THE_PLAN, TENSORRT_ONLY, BuildOptions
from ct_deploy.runtime.engines import engine_module
from ct_deploy.runtime.errors import DeployError, flag, given
from ct_deploy.runtime.framing import Framing, size_text
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Profile, Spec

_USUAL_CANVAS = (512, 512)


def target_spec(source: Path, spec: Spec, options: BuildOptions, reporter: Reporter) -> Spec:
    if spec.engine == "trt" and not spec.plan:
        _check_finishing(source, spec, options)
        return spec
    if spec.engine is not None:
        raise DeployError(f"{source} is already built for {spec.engine}. Give the model that `export` wrote.")
    engine = options.engine or "ort"
    module = engine_module(engine)  # refuses an unknown name
    if engine != "trt":  # the gate runs on the engine itself
        module.availability()
    precision = options.precision or ("int8" if options.calib else "fp16" if engine == "trt" else "fp32")
    if precision == "int8" and options.calib is None:
        raise DeployError("INT8 needs images to calibrate on. Add --calib FOLDER, or a video.")
    if not spec.any_size and spec.framing.canvas and options.size not in (None, spec.framing.canvas):
        raise DeployError(f"{source} was traced at {size_text(spec.framing.canvas)}. Export it again at the new size.")
    framing, profile = spec.framing.on_canvas(options.size) if options.size else spec.framing, None
    if engine == "trt" and options.tune:
        raise DeployError("TensorRT times its kernels in every build. Leave out --tune.")
    if engine == "trt":
        framing, profile = _profile(framing, spec, options, reporter)
    elif stray := [name for name in given(options) if name in TENSORRT_ONLY]:
        raise DeployError(f"{', '.join(map(flag, stray))} is for TensorRT. Add --engine trt, or leave it out.")
    return replace(spec, framing=framing, engine=engine, precision=precision, profile=profile)


def _profile(framing: Framing, spec: Spec, options: BuildOptions, reporter: Reporter) -> tuple[Framing, Profile]:
    batch = options.max_batch or 1
    if options.max_size:
        if framing.canvas:
            raise DeployError(
                f"The model's canvas is fixed at {size_text(framing.canvas)}. Give --size, or export it without one."
            )
        smallest, largest = options.min_size or (framing.multiple,) * 2, options.max_size
        for size in smallest, largest:
            framing.on_canvas(size)  # refuses what the network cannot take
        if smallest[0] > largest[0] or smallest[1] > largest[1]:
            raise DeployError("--min-size is larger than --max-size. Swap them.")
        return framing, Profile(smallest, largest, largest, batch)
    if framing.canvas is None:
        canvas = replace(framing, always_pad=False).padded(spec.training_size or _USUAL_CANVAS)
        framing = framing.on_canvas(canvas)
        which = "the training size" if spec.training_size else "for want of a training size"
        reporter.note(
            f"TensorRT builds for one canvas: {size_text(canvas)}, {which}. "
            "Choose another with --size, or keep the model's own framing with --max-size."
        )
    assert framing.canvas is not None
    return framing, Profile(framing.canvas, framing.canvas, framing.canvas, batch)


def _check_finishing(source: Path, spec: Spec, options: BuildOptions) -> None:
    stray = [name for name in given(options) if name not in FOR_THE_PLAN]
    stray += [name for name in ("engine", "precision") if getattr(options, name) not in (None, getattr(spec, name))]
    if stray:
        raise DeployError(
            f"{source} is already prepared for trt in {spec.precision}, so {', '.join(map(flag, stray))} cannot "
            "change it. Leave that out, or give the model that `export` wrote."
        )
