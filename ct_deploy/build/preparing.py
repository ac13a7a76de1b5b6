"""The ONNX half of a build: rewrite, calibrate, lower and judge."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from ct_deploy.build import graph
from ct_deploy.build.calibration import calibrate
from ct_deploy.build.gate import Gate, agreement_gate, gate_for, gate_labels
from ct_deploy.build.lowering import lower_until_passing, multiplications
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.passes.canvas import fix_canvas
from ct_deploy.build.passes.deformable import runnable_here
from ct_deploy.build.passes.emulated_half import write_emulated
from ct_deploy.build.probe_record import PROBES_KEY, detect_probes, probe_record
from ct_deploy.build.recipes import Candidate, Lowering, recipe_for
from ct_deploy.build.samples import Samples, choose_samples
from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.evaluation import detect_all
from ct_deploy.measure.probes import probe_images
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import size_of
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.sources import spread
from ct_deploy.runtime.spec import Spec, Verdict
from ct_deploy.runtime.suppression import Suppression

_RANKING_IMAGES = 8


def prepare(
    source: Path, output: Path, candidate: Candidate, options: BuildOptions, scratch: Path, reporter: Reporter
) -> Callable[[Path], Verdict] | None:
    """Write the graph. If the user gave pictures, return the gate as a function of a finished plan."""
    spec = candidate.spec
    recipe = recipe_for(str(spec.engine), spec.precision)
    tried = spec if options.calib or options.images else _without_floor(spec)
    trial = _Trial(
        scratch, tried, "ort" if spec.engine == "trt" else "auto", options.threads or usable_cpus(), reporter
    )
    original = graph.load(source)
    if spec.framing.canvas is not None:
        fix_canvas(original, spec.framing.canvas)
    network = graph.apply(original.clone(), candidate.rewrites)
    graph.apply(original, [runnable_here])
    on_ort = replace(trial, engine="ort")  # where the export was proven
    samples, gate = _prepare_gate(source, original, options, on_ort, calibrates=recipe.lowering is not None)
    if recipe.lowering is None:
        verdict = gate(trial.detect(network, samples.gate, "Checking"))
        if not verdict.passed:
            raise DeployError(f"No model was written: it has {verdict.describe()}. Use the export as it is.")
    else:
        network, verdict = _lower(network, recipe.lowering, samples, gate, trial)
    if spec.profile:
        probes = [detect_probes(trial.file(model), "ort", trial.threads) for model in (original, network)]
        network.metadata_props[PROBES_KEY] = probe_record(*probes)
        if spec.profile.max_batch == 1:  # a static shape gives TensorRT the most to fold
            graph.fix_batch(network, 1)
    graph.save(network, replace(spec, verdict=replace(verdict, made_up=samples.made_up)), output)

    def judge(plan: Path) -> Verdict:
        return gate(detect_all(plan, samples.gate, "trt", None, reporter, "Checking the engine", options.device))

    return None if samples.made_up else judge


def _without_floor(spec: Spec) -> Spec:
    """Made-up pictures hold no object, so all that there is to compare scores low. Soft-NMS would need a floor."""
    rule = spec.suppression
    return replace(spec, suppression=rule and Suppression(0.5 if rule.sigma else rule.iou, most=rule.most))


@dataclass(frozen=True)
class _Trial:
    """Runs a candidate on the CPU as users will: from a file, through Detector."""

    scratch: Path
    spec: Spec
    engine: str
    threads: int
    reporter: Reporter

    def file(self, model: ir.Model) -> Path:
        path = self.scratch / "candidate.onnx"
        if self.spec.engine == "trt":
            return write_emulated(model, self.spec, path)
        graph.save(model, self.spec, path)
        return path

    def detect(self, model: ir.Model, images: Sequence[Path], title: str | None = None) -> list[Detections]:
        return detect_all(
            self.file(model), images, self.engine, self.threads, self.reporter if title else SILENT, title
        )


def _prepare_gate(
    source: Path, network: ir.Model, options: BuildOptions, trial: _Trial, calibrates: bool
) -> tuple[Samples, Gate]:
    """The build's images, and a gate that knows what the FP32 model finds in them on the build's canvas."""
    spec, reporter = trial.spec, trial.reporter
    reframed = spec.framing != read_spec(source).framing
    pictures = options.calib or options.images
    if pictures is None:
        if reframed:
            reporter.note("What the new canvas costs in accuracy was not measured. --images SOURCE measures it.")
        probes = probe_images(trial.scratch)
        gate = agreement_gate(trial.detect(network, probes), options.agreement_limit, floor=0)
        return Samples(probes, probes, made_up=True), gate
    annotations = gate_labels(options, spec, reporter)
    calib, held_out = (options.calib, options.images) if calibrates else (None, options.images or pictures)
    samples = choose_samples(calib, held_out, annotations, trial.scratch, reporter)
    if spec.profile and spec.framing.canvas is None:
        for path in samples.gate:
            spec.profile.check(spec.framing.place(size_of(load_image(path))))
    reference = trial.detect(network, samples.gate, "Running the FP32 model")
    gate = gate_for(options, annotations, samples.gate, reference)
    if reframed:
        exported = graph.apply(graph.load(source), [runnable_here])
        before = gate(replace(trial, spec=read_spec(source)).detect(exported, samples.gate, "Running it as exported"))
        cost = f"AP {before.value:.2f} to {before.reference:.2f}" if annotations else f"agreement {before.value:.1f}%"
        reporter.note(f"The new canvas alone changes the boxes ({cost}). The gate compares on the new canvas.")
    return samples, gate


def _lower(
    network: ir.Model, lowering: Lowering, samples: Samples, gate: Gate, trial: _Trial
) -> tuple[ir.Model, Verdict]:
    paths = trial.reporter.track(samples.calibration, "Calibrating", len(samples.calibration))
    calibration = calibrate(network, (trial.spec.framing.frame(load_image(path))[0] for path in paths), trial.threads)
    layers = lowering.layers(network, calibration)
    # Layers are ranked on calibration images, so that the gate's images steer as little as they can.
    ranking_images = spread(samples.calibration, _RANKING_IMAGES)
    unharmed = functools.cache(lambda: trial.detect(network, ranking_images))

    def lowered(chosen: Collection[str]) -> ir.Model:
        return graph.apply(network.clone(), [lambda model: lowering.apply(model, calibration, chosen)])

    verdict = lower_until_passing(
        layers,
        multiplications(network, calibration),
        judge=lambda chosen: gate(trial.detect(lowered(chosen), samples.gate, "Checking")),
        harm=lambda layer: -agreement(trial.detect(lowered([layer]), ranking_images), unharmed(), floor=0),
        reporter=trial.reporter,
    )
    return lowered([layer for layer in layers if layer not in verdict.float_layers]), verdict
