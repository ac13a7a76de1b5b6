"""`build`: rewrite, calibrate, lower, judge, and only then write."""

import functools
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from ct_deploy.build import graph
from ct_deploy.build.calibration import calibrate
from ct_deploy.build.gate import Gate, agreement_gate, ap_gate
from ct_deploy.build.lowering import lower_until_passing, lowerable_layers, multiplications
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.passes.canvas import fix_canvas
from ct_deploy.build.recipes import Recipe, recipe_for
from ct_deploy.build.samples import Samples, choose_samples
from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.coco import read_annotations
from ct_deploy.measure.evaluation import detect_all
from ct_deploy.measure.probes import probe_images
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import MODELS_FOLDER, StrPath, refuse_to_overwrite, staged
from ct_deploy.runtime.images import ImageInput, load_image
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.sources import spread
from ct_deploy.runtime.spec import Spec, Verdict, read_spec

_RANKING_IMAGES = 8


def build(
    model: StrPath, output: StrPath | None = None, options: BuildOptions | None = None, reporter: Reporter = SILENT
) -> Path:
    """Tune an exported model for an engine, and return the file's path. A result that fails the gate is not written."""
    source, options = Path(model), options or BuildOptions()
    precision = options.chosen_precision
    recipe = recipe_for(options.engine, precision)
    exported = read_spec(source)
    if exported.engine is not None:
        raise DeployError(f"{source} is already built for {exported.engine}. Give the model that `export` wrote.")
    framing = exported.framing.on_canvas(options.size) if options.size else exported.framing
    spec = replace(exported, framing=framing, engine=options.engine, precision=precision)
    target = Path(output) if output else MODELS_FOLDER / f"{source.stem}.{options.engine}-{precision}.onnx"
    refuse_to_overwrite(target, source, options.annotations, options.calib, options.images)

    with staged(target) as draft, tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch:
        trial = _Trial(Path(scratch), spec, options.threads or usable_cpus(), reporter)
        network = graph.load(source)
        if framing.canvas is not None:
            fix_canvas(network, framing.canvas)
        samples, gate = _prepare_gate(source, network, exported, options, trial)
        graph.apply(network, recipe.rewrites)
        if recipe.lower is None:
            verdict = gate(trial.detect(network, samples.gate, "Checking"))
            if not verdict.passed:
                raise DeployError(f"No model was written: it has {verdict.describe()}. Use the export as it is.")
        else:
            network, verdict = _lower(network, recipe, samples, gate, trial)
        draft.write_bytes(graph.serialised(network, replace(spec, verdict=verdict)))
    return target


@dataclass(frozen=True)
class _Trial:
    """Runs a candidate as users will: from a file, through Detector."""

    scratch: Path
    spec: Spec
    threads: int
    reporter: Reporter

    def detect(self, model: ir.Model, images: Sequence[ImageInput], title: str | None = None) -> list[Detections]:
        path = self.scratch / "candidate.onnx"
        path.write_bytes(graph.serialised(model, self.spec))
        return detect_all(path, images, "ort", self.threads, self.reporter if title else SILENT, title)


def _prepare_gate(
    source: Path, network: ir.Model, exported: Spec, options: BuildOptions, trial: _Trial
) -> tuple[Samples, Gate]:
    """The build's images, and a gate that knows what the FP32 model finds in them on the build's canvas."""
    pictures = options.calib or options.images
    if pictures is None:
        probes = probe_images(trial.scratch)
        return Samples(probes, probes), agreement_gate(trial.detect(network, probes), options.agreement_limit, floor=0)
    annotations = read_annotations(options.annotations) if options.annotations else None
    if annotations:
        annotations.check_classes(exported.class_names, trial.reporter)
    samples = choose_samples(pictures, options.calib and options.images, annotations, trial.scratch, trial.reporter)
    reference = trial.detect(network, samples.gate, "Running the FP32 model")
    if annotations:
        ids = annotations.image_ids(options.images or pictures)
        gate = ap_gate(reference, annotations, [ids[path] for path in samples.gate], options.ap_limit)
    else:
        gate = agreement_gate(reference, options.agreement_limit)
    if trial.spec.framing != exported.framing:
        original = detect_all(source, samples.gate, "ort", trial.threads, trial.reporter, "Running it as exported")
        before = gate(original)
        cost = f"AP {before.value:.2f} to {before.reference:.2f}" if annotations else f"agreement {before.value:.1f}%"
        trial.reporter.note(f"The new canvas alone changes the boxes ({cost}). The gate compares on the new canvas.")
    return samples, gate


def _lower(network: ir.Model, recipe: Recipe, samples: Samples, gate: Gate, trial: _Trial) -> tuple[ir.Model, Verdict]:
    lower = recipe.lower
    assert lower is not None
    paths = trial.reporter.track(samples.calibration, "Calibrating", len(samples.calibration))
    calibration = calibrate(network, (trial.spec.framing.frame(load_image(path))[0] for path in paths), trial.threads)
    layers = lowerable_layers(network)
    # Layers are ranked on calibration images, so that the gate's images steer as little as they can.
    ranking_images = spread(samples.calibration, _RANKING_IMAGES)
    unharmed = functools.cache(lambda: trial.detect(network, ranking_images))

    def lowered(chosen: Collection[str]) -> ir.Model:
        return graph.apply(network.clone(), [lambda model: lower(model, calibration, chosen)])

    verdict = lower_until_passing(
        layers,
        multiplications(network, calibration),
        judge=lambda chosen: gate(trial.detect(lowered(chosen), samples.gate, "Checking")),
        harm=lambda layer: -agreement(trial.detect(lowered([layer]), ranking_images), unharmed(), floor=0),
        reporter=trial.reporter,
    )
    return lowered([layer for layer in layers if layer not in verdict.float_layers]), verdict
