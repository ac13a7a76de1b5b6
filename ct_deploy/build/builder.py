"""`build`: prepare the ONNX graph, make TensorRT's plan of it, and write only what has passed its check."""

import tempfile
from pathlib import Path

from ct_deploy.build.options import BuildOptions
from ct_deploy.build.plan import builder_gpu, write_plan
from ct_deploy.build.target import target_spec
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.errors import needs_extra
from ct_deploy.runtime.files import MODELS_FOLDER, StrPath, check_output, staged
from ct_deploy.runtime.reporter import SILENT, Reporter


def build(
    model: StrPath, output: StrPath | None = None, options: BuildOptions | None = None, reporter: Reporter = SILENT
) -> Path:
    """Tune an exported model for an engine, and return the file's path. A result that fails the gate is not written."""
    source, options = Path(model), options or BuildOptions()
    found = read_spec(source)
    spec = target_spec(source, found, options, reporter)
    to_plan = spec.engine == "trt" and not options.prepare_only
    suffixes = (".plan", ".engine", ".trt") if to_plan else (".onnx",)
    inputs = source, options.annotations, options.calib, options.images
    if output:
        check_output(Path(output), suffixes, *inputs)
    candidate = None
    if found.engine is None:
        # Not at the top: a prepared file is finished without onnx.
        with reporter.step("Loading onnx"), needs_extra("build"):
            from ct_deploy.build.preparing import prepare
            from ct_deploy.build.recipes import Candidate
            from ct_deploy.build.tuning import tune

        candidate = tune(source, spec, options, reporter) if options.tune else Candidate.usual(spec)
        spec = candidate.spec
    name = source.stem.removesuffix(f".trt-{spec.precision}")
    ending = f"{spec.precision}.plan" if to_plan else f"{spec.engine}-{spec.precision}.onnx"
    target = Path(output) if output else MODELS_FOLDER / f"{name}.{ending}"
    check_output(target, suffixes, *inputs)
    gpu = builder_gpu(options.device) if to_plan else None  # before the slow part, since it may refuse

    with staged(target) as draft, tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch:
        prepared, judge = source, None
        if candidate:
            prepared = Path(scratch, "prepared.onnx") if to_plan else draft
            judge = prepare(source, prepared, candidate, options, Path(scratch), reporter)
        if to_plan:
            write_plan(prepared, draft, target, gpu, judge, options, reporter)
    return target
