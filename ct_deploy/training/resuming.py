"""The state of an unfinished run, kept beside its output."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ct_deploy.checkpoints.unpickling import read_container
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import opened, sha256_of, staged
from ct_deploy.training.history import Epoch
from ct_deploy.training.learner import Learner
from ct_deploy.training.options import TrainOptions

_FREE_TO_CHANGE = ("images", "val_images", "device", "threads", "resume")


class RunState:
    def __init__(self, output: Path, options: TrainOptions) -> None:
        self.path = output.with_name(f"{output.name}.resume")
        # Files count by their content, so that a run can move to another machine.
        self._settings = {
            name: _fingerprint(value) if isinstance(value, Path) else value
            for name, value in asdict(options).items()
            if name not in _FREE_TO_CHANGE
        }
        self._saved = self._read(output, options.resume)

    def save(self, learner: Learner, history: list[Epoch]) -> None:
        state = {"settings": self._settings, "learner": learner.state_dict(), "history": list(map(asdict, history))}
        with staged(self.path) as draft, draft.open("wb") as file:
            torch.save(state, file)

    def restore(self, learner: Learner) -> list[Epoch]:
        """The epochs that are done."""
        saved, self._saved = self._saved, None
        if saved is None:
            self.save(learner, [])  # an output that cannot be written shows now
            return []
        with self._explained():
            learner.load_state_dict(saved["learner"])
            return [Epoch(**epoch) for epoch in saved["history"]]

    def _read(self, output: Path, resume: bool) -> Any:
        """Refuse whatever would lose a trained model."""
        if not self.path.exists():
            if output.exists():
                raise DeployError(f"{output} exists, and has no unfinished run. Choose another name, or delete it.")
            return None
        with self._explained():
            saved = read_container(self.path)
            if not saved["history"]:
                return None
            changed = [name for name, value in self._settings.items() if saved["settings"].get(name) != value]
        afresh = f"or delete it and {output} to start again"
        if not resume:
            raise DeployError(f"{self.path} holds an unfinished run. Add --resume to go on with it, {afresh}.")
        if changed:
            raise DeployError(f"{self.path} was started with another {changed[0]}. Give the same options, {afresh}.")
        if not output.exists():
            raise DeployError(f"{self.path} needs the best weights so far. Put {output} back beside it.")
        return saved

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise DeployError(f"{self.path} is not a run's state ({first_line(error)}). Delete it.") from error


def _fingerprint(path: Path) -> str:
    with opened(path, "input"):  # for its errors
        return sha256_of(path)
