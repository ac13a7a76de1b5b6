"""`compress`: from a checkpoint and unlabelled images to a faster checkpoint that has passed the gate."""

import tempfile
import time
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

import torch

from ct_deploy.build.gate import gate_for, gate_labels
from ct_deploy.build.samples import choose_samples
from ct_deploy.checkpoints import native
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.compress.distilling import distil
from ct_deploy.compress.options import CompressOptions
from ct_deploy.compress.pruning import Pruner
from ct_deploy.compress.sizing import prune_to_speed
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath, staged
from ct_deploy.runtime.images import image_size, load_image
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.spec import Spec, Verdict
from ct_deploy.training.batches import Batches
from ct_deploy.training.examples import Example, Objects
from ct_deploy.training.hardware import hardware_for
from ct_deploy.training.inference import detect_as_saved

_MOST_IMAGES = 4000
_CROP, _BATCH, _RANKING_BATCHES = 320, 4, 16
_SCALES = (0.75, 1.33)  # narrower than training's: it need only copy the original on pictures like these
_LEAST_DISTILLING = 0.25  # of the budget, even if the rest has overrun it


@dataclass(frozen=True)
class Compression:
    speedup: float
    verdict: Verdict
    seconds: float


def compress(
    checkpoint: StrPath, output: StrPath, options: CompressOptions, reporter: Reporter = SILENT
) -> Compression:
    """A result that fails the gate is written as NAME.rejected.pth, so that the work is not lost, and raises."""
    started, source, target = time.monotonic(), Path(checkpoint), Path(output)
    native.check_name(target, source)
    if target.exists():
        raise DeployError(f"{target} exists. Choose another name, or delete it.")
    with (
        staged(target) as draft,
        tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch,
        hardware_for(options.device, options.threads, "Use a smaller --size, or another --device") as hardware,
    ):
        torch.manual_seed(options.seed)
        original, spec = load_checkpoint(source, options.hints, reporter)
        if not isinstance(original.head, CenterNetHead):
            raise DeployError(f"compress takes CenterNet, and {source} is {spec.family}. For speed, build it in INT8.")
        annotations = gate_labels(options, spec, reporter)
        samples = choose_samples(options.calib, options.images, annotations, Path(scratch), reporter, _MOST_IMAGES)
        checking = time.monotonic()
        reference = detect_as_saved(
            original, spec, reporter.track(samples.gate, "Running the original", len(samples.gate))
        )
        gate = gate_for(options, annotations, samples.gate, reference)
        checking = time.monotonic() - checking

        examples = [Example(path, image_size(path), Objects.none()) for path in samples.calibration]
        batches = Batches(examples, spec.framing, _crop(spec, examples), _BATCH, options.seed, scales=_SCALES)
        crops = (batch for batch, _ in batches.stream(range(2**40), hardware.workers, hardware.on_gpu))
        pruner = Pruner(original, list(islice(crops, _RANKING_BATCHES)), hardware, reporter)
        image = load_image(samples.gate[0])
        pruned, speedup = prune_to_speed(original, pruner, spec, image, options.speedup, Path(scratch), reporter)

        budget = 60 * options.minutes
        seconds = max(budget - (time.monotonic() - started) - 1.5 * checking, _LEAST_DISTILLING * budget)
        reporter.note(f"Distilling from {len(examples)} images on {hardware.describe()}")
        result = distil(original, pruned, crops, seconds, hardware, reporter)
        crops.close()
        verdict = gate(detect_as_saved(result, spec, reporter.track(samples.gate, "Checking", len(samples.gate))))
        if not verdict.passed:
            names = (target.with_suffix(f".rejected{number or ''}.pth") for number in count())
            native.write(result, spec, rejected := next(name for name in names if not name.exists()))
            raise DeployError(
                f"The result has {verdict.describe()}, so it is kept as {rejected}. "
                "Give more --minutes or more images, or a lower --speedup."
            )
        native.write(result, spec, draft)
    return Compression(speedup, verdict, time.monotonic() - started)


def _crop(spec: Spec, examples: list[Example]) -> int:
    largest = max(max(spec.framing.place(example.size).canvas) for example in examples)
    return replace(spec.framing, always_pad=False).padded((min(largest, _CROP), 1))[0]
