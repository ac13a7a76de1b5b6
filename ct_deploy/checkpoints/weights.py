"""Putting a checkpoint's tensors into a network: every one of them, by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ct_deploy.runtime.errors import DeployError, listing

Weights: TypeAlias = dict[str, Tensor]


def find_weights(container: Any) -> Weights:
    """The state dict inside a container, without the prefixes that wrappers add to its keys."""
    state = container.get("state_dict", container) if isinstance(container, Mapping) else None
    if not isinstance(state, Mapping) or not any(isinstance(value, Tensor) for value in state.values()):
        raise DeployError("it holds no state dict. Give the checkpoint as training saved it, not a pickled model.")
    if foreign := [str(key) for key, value in state.items() if not isinstance(value, Tensor)]:
        raise DeployError(f"its state dict holds more than tensors: {listing(foreign)}. Save plain weights.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in state.items()}


def shape_of(weights: Weights, key: str) -> torch.Size:
    """The shape of a convolution's weight, from which a layer's width is read."""
    if key not in weights:
        raise DeployError(f"it lacks the weight {key}. Give the complete checkpoint.")
    if weights[key].ndim != 4 or not weights[key].numel():
        raise DeployError(f"{key} is not a convolution's weight. Give the checkpoint as training saved it.")
    return weights[key].shape


def load_strictly(network: nn.Module, weights: Weights, prefixes: Sequence[tuple[str, str]]) -> None:
    """Fill `network`, whose tensors may be on the meta device. `prefixes` pairs our names with the file's."""
    wanted = {renamed(key, prefixes): (key, tensor) for key, tensor in network.state_dict().items()}
    counters = {key for key in (*wanted, *weights) if key.endswith(".num_batches_tracked")}  # only training reads them
    if missing := [key for key in wanted if key not in weights and key not in counters]:
        raise DeployError(f"it lacks the weights {listing(missing)}. Give the complete checkpoint.")
    if unused := [key for key in weights if key not in wanted and key not in counters]:
        raise DeployError(
            f"the network has no place for the weights {listing(unused)}. "
            "It is a changed architecture, or a model for another task."
        )
    state = {}
    for theirs, (ours, blank) in wanted.items():
        tensor = torch.tensor(0) if theirs in counters else weights[theirs].detach()
        if tensor.shape != blank.shape:
            raise DeployError(
                f"{theirs} has the shape {tuple(tensor.shape)}, where this architecture has {tuple(blank.shape)}. "
                "The weights and the config do not belong together."
            )
        state[ours] = tensor.to(blank.dtype).contiguous()
        if not state[ours].isfinite().all():
            raise DeployError(f"{theirs} holds NaN or infinity, so training diverged. Use an earlier checkpoint.")
    network.load_state_dict(state, assign=True)
    network.eval().requires_grad_(False)


def renamed(key: str, prefixes: Sequence[tuple[str, str]]) -> str:
    return next((theirs + key.removeprefix(ours) for ours, theirs in prefixes if key.startswith(ours)), key)
