"""`train`: from labelled images to a checkpoint."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ct_deploy.checkpoints import native
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.spec import Spec
from ct_deploy.training.batches import Batch, Batches
from ct_deploy.training.examples import DataSet, read_data_set
from ct_deploy.training.families.objective import Objective
from ct_deploy.training.hardware import Hardware, hardware_for
from ct_deploy.training.history import Epoch, best_of, plot, progress_line
from ct_deploy.training.inference import detect_as_saved
from ct_deploy.training.learner import Learner
from ct_deploy.training.options import TrainOptions
from ct_deploy.training.resuming import RunState
from ct_deploy.training.setup import has_frozen_norms, set_up

_VALIDATIONS = 10  # in a run: on a small set, one takes nearly as long as an epoch


def train(output: StrPath, options: TrainOptions, reporter: Reporter = SILENT) -> list[Epoch]:
    """Write the weights with the best validation AP to `output`, and a plot beside it. Return every epoch's figures."""
    target = Path(output)
    native.check_name(target, options.start, options.annotations, options.val_annotations)
    data = read_data_set(options, reporter)
    with hardware_for(options.device, options.threads, "Use a smaller --batch or --crop") as hardware:
        torch.manual_seed(options.seed)
        state = RunState(target, options)
        setup = set_up(options, data, reporter)
        learner = Learner(setup.network, setup.rates, hardware)
        if history := state.restore(learner):
            reporter.note(f"Resuming after epoch {len(history)}.")
        reporter.note(f"Training on {hardware.describe()}")
        batches = Batches(
            data.training, setup.spec.framing, setup.crop, options.batch, options.seed, setup.objective.targets
        )
        run = _Run(learner, setup.objective, hardware, batches.per_epoch, options.epochs, reporter)
        stream = batches.stream(range(learner.steps, run.steps), hardware.workers, hardware.on_gpu)
        for number in range(len(history) + 1, options.epochs + 1):
            torch.manual_seed(options.seed + number)
            started = time.perf_counter()
            epoch = run.learn(number, stream)
            if (options.epochs - number) % math.ceil(options.epochs / _VALIDATIONS) == 0 or number == 1:
                epoch = _validated(epoch, learner, setup.spec, data, reporter)
            history.append(replace(epoch, seconds=time.perf_counter() - started))
            if best_of(history) is history[-1]:
                native.write(learner.average, setup.spec, target)
            state.save(learner, history)
            if epoch.ap is not None:
                plot(history, plot_path(target))
            reporter.note(progress_line(history, options.epochs))
    state.path.unlink()
    return history


def plot_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.curves.png")


@dataclass(frozen=True)
class _Run:
    learner: Learner
    objective: Objective[Any]
    hardware: Hardware
    per_epoch: int
    epochs: int
    reporter: Reporter

    @property
    def steps(self) -> int:
        return self.per_epoch * self.epochs

    def learn(self, number: int, stream: Iterator[Batch]) -> Epoch:
        network, device = self.learner.network.train(), self.hardware.device
        network.backbone.train(not has_frozen_norms(network))
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        waiting, asked = 0.0, time.perf_counter()
        for crops, targets in self.reporter.track(islice(stream, self.per_epoch), "Training", self.per_epoch):
            waiting += time.perf_counter() - asked
            losses = self.objective.losses(
                self.hardware.run(network, crops),
                {name: target.to(device, non_blocking=True) for name, target in targets.items()},
            )
            self.learner.step(torch.stack(list(losses.values())).sum(), (self.learner.steps + 0.5) / self.steps)
            for name, loss in losses.items():
                totals[name] += loss.detach()
            asked = time.perf_counter()
        return Epoch(number, {name: float(total) / self.per_epoch for name, total in totals.items()}, 0, waiting)


def _validated(epoch: Epoch, learner: Learner, spec: Spec, data: DataSet, reporter: Reporter) -> Epoch:
    found = detect_as_saved(learner.average, spec, reporter.track(data.validation, "Training", len(data.validation)))
    accuracy = data.validation_labels.score(dict(zip(data.validation.values(), found, strict=True)))
    return replace(epoch, ap=accuracy.ap, ap50=accuracy.ap50)
