"""Gradient descent on any network and any loss: AdamW, a cosine schedule, and a running average of the weights."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.errors import DeployError
from ct_deploy.training.hardware import Hardware

_WARM_UP = 0.03  # of the run
_WEIGHT_DECAY = 0.05
_MOST_GRADIENT = 35.0
_AVERAGED_SHARE = 0.03  # of the steps so far


class Learner:
    def __init__(self, network: Assembly, rates: Mapping[nn.Parameter, float], hardware: Hardware) -> None:
        """`rates` has the highest learning rate of each parameter that learns."""
        self.network, self.steps = network, 0
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        """What is validated and saved."""
        self.average.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        hardware.take(network)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in network.parameters():
            parameter.requires_grad_(parameter in rates)
            if parameter in rates:
                groups.setdefault((rates[parameter], _WEIGHT_DECAY * (parameter.ndim > 1)), []).append(parameter)
        self._optimiser = torch.optim.AdamW(
            [{"params": group, "peak": peak, "weight_decay": decay} for (peak, decay), group in groups.items()],
            betas=(0.9, 0.99),
            fused=True,
        )
        self._current, self._averaged = (
            [tensor for tensor in one.state_dict().values() if tensor.is_floating_point()]
            for one in (network, self.average)
        )

    def step(self, loss: Tensor, progress: float) -> None:
        """`progress` runs from 0 to 1 over the run."""
        share = min(progress / _WARM_UP, 1) * (0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2)
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak"] * share
        loss.backward()
        if not nn.utils.clip_grad_norm_(self.network.parameters(), _MOST_GRADIENT, foreach=True).isfinite():
            raise DeployError(
                "The gradients are not finite. Give train a lower --learning-rate, compress a lower --speedup."
            )
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.steps += 1
        torch._foreach_lerp_(self._averaged, self._current, 1 / (1 + _AVERAGED_SHARE * self.steps))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps} | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"network": self.network, "average": self.average, "optimiser": self._optimiser}
