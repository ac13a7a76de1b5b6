"""`--tune`: time the ways in which a model could be built, on this machine, and keep the fastest."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ct_deploy.build import graph
from ct_deploy.build.calibration import calibrate
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.passes.canvas import fix_canvas
from ct_deploy.build.recipes import Candidate, recipe_for
from ct_deploy.measure.probes import probe_image
from ct_deploy.measure.racing import race
from ct_deploy.measure.timing import DEFAULT_FRAME
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.engines import CPU_ENGINES, engine_state
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.sources import sample_images
from ct_deploy.runtime.spec import Spec

_ROUNDS = 16
_WORTH_A_CHANGE = 0.98  # less than this is noise


def tune(source: Path, spec: Spec, options: BuildOptions, reporter: Reporter) -> Candidate:
    with tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch:
        return _tune(source, spec, options, Path(scratch), reporter)


def _tune(source: Path, spec: Spec, options: BuildOptions, scratch: Path, reporter: Reporter) -> Candidate:
    """For each engine that may be used, switch each optional rewrite in turn, and keep what is faster."""
    ready = [name for name in CPU_ENGINES if engine_state(name).startswith("ready")]
    specs = [spec] if options.engine else [replace(spec, engine=name) for name in ready]
    pictures, threads = options.calib or options.images, options.threads or usable_cpus()
    image = load_image(sample_images(pictures, 1, scratch)[0]) if pictures else probe_image(DEFAULT_FRAME)
    model = graph.load(source)

    def faster(holder: Candidate, challenger: Candidate) -> Candidate:
        with reporter.step("Tuning"):
            files = [
                write_stand_in(model, one, image, scratch / f"{index}.onnx")
                for index, one in enumerate([holder, challenger])
            ]
            held, challenged = quickest_times(files, image, threads)
        reporter.note(f"{challenged:.1f} ms for {challenger.describe()}, beside {held:.1f} ms for {holder.describe()}")
        return challenger if challenged < _WORTH_A_CHANGE * held else holder

    winner = None
    for one_spec in specs:
        recipe = recipe_for(str(one_spec.engine), spec.precision)
        best = Candidate.usual(one_spec)
        for switched in recipe.optional:
            chosen = [one for one in recipe.optional if (one in best.rewrites) != (one is switched)]
            best = faster(best, replace(best, rewrites=[*recipe.required, *chosen]))
        winner = faster(winner, best) if winner else best
    assert winner is not None
    reporter.note(f"Chose {winner.describe()}")
    return winner


def write_stand_in(model: ir.Model, candidate: Candidate, image: Pixels, path: Path) -> Path:
    """A build that is only good for timing: it is calibrated on one image, and not judged."""
    spec, model = candidate.spec, model.clone()
    if spec.framing.canvas is not None:
        fix_canvas(model, spec.framing.canvas)
    graph.apply(model, candidate.rewrites)
    if lowering := recipe_for(str(spec.engine), spec.precision).lowering:
        calibration = calibrate(model, [spec.framing.frame(image)[0]], 1)
        graph.apply(model, [lambda one: lowering.apply(one, calibration, lowering.layers(one, calibration))])
    graph.save(model, spec, path)
    return path


def quickest_times(models: Sequence[Path], image: Pixels, threads: int) -> list[float]:
    """In milliseconds. The quickest tenth, since other work on the machine only ever adds."""
    with ExitStack() as stack:
        detectors = [stack.enter_context(Detector(model, threads=threads)) for model in models]
        return [float(np.percentile(times, 10)) for times in race([one.detect for one in detectors], [image], _ROUNDS)]
