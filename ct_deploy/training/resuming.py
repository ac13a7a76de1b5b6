"""The state of an unfinished run, kept beside its output."""

from dataclasses import asdict
from pathlib import Path

import torch

from ct_deploy.checkpoints.unpickling import read_container
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import sha256_of, staged
from ct_deploy.training.history import Epoch
from ct_deploy.training.learner import Learner
from ct_deploy.training.options import TrainOptions

_FREE_TO_CHANGE = ("images", "val_images", "device", "threads", "resume")


class RunState:
    def __init__(self, output: Path, options: TrainOptions) -> None:
        self.path = output.with_name(f"{output.name}.resume")
        # Files count by their content, so that a run can move to another machine.
        self._settings = {
            name: sha256_of(value) if isinstance(value, Path) else value
            for name, value in asdict(options).items()
            if name not in _FREE_TO_CHANGE
        }

    def save(self, learner: Learner, history: list[Epoch]) -> None:
        state = {"settings": self._settings, "learner": learner.state_dict(), "history": list(map(asdict, history))}
        with staged(self.path) as draft, draft.open("wb") as file:
            torch.save(state, file)

    def restore(self, learner: Learner) -> list[Epoch]:
        state = read_container(self.path)
        try:
            if changed := [name for name, value in self._settings.items() if state["settings"].get(name) != value]:
                raise DeployError(
                    f"The run in {self.path} was started with another {changed[0].replace('_', ' ')}. "
                    "Give the same options as then, or delete that file to start again."
                )
            learner.load_state_dict(state["learner"])
            return [Epoch(**epoch) for epoch in state["history"]]
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise DeployError(f"{self.path} is not a run's state ({first_line(error)}). Delete it.") from error
