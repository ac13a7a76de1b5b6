"""Putting a checkpoint's tensors into a network: every one of them, by name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ct_deploy.networks.base import Network
from ct_deploy.networks.hourglass import MOST_LEVELS, Hourglass
from ct_deploy.networks.resnet import STAGES, ResNet
from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.reporter import Reporter

Weights: TypeAlias = dict[str, Tensor]
Renames: TypeAlias = Sequence[tuple[str, str]]
"""Regular expressions and their replacements, which in turn take our name of a weight to the file's."""

_PLAIN = ("state_dict", "model_state_dict", "model", "net", "weights")
_MOST_REPEATED_BYTES = 1 << 20  # in a tensor that was saved after `expand`
_WRAPPER = re.compile(r"^(module\.|model\.|net\.|_orig_mod\.)+|_orig_mod\.")


def find_weights(container: Any, reporter: Reporter) -> Weights:
    """The state dict inside a container, without the prefixes that wrappers add to its keys."""
    found = dict(_state_dicts(container))
    if not found:
        raise DeployError("it holds no state dict. If it is a pickled model, save model.state_dict() in its place.")
    averaged = [name for name in found if re.search(r"(^|[_./])ema($|[_./])", name.lower())]
    plain = [name for name in found if name not in averaged]
    plain = [name for name in _PLAIN if name in plain][:1] or plain
    if "meta" in container and averaged == ["ema_state_dict"]:
        averaged = []  # mmengine swaps the two as it saves, so its averaged weights are the state dict
    if len(plain) > 1 or len(averaged) > 1:
        raise DeployError(f"it holds several state dicts ({listing(list(found))}). Save the one that you want.")
    weights: Weights = {}
    for name in plain + averaged:  # an average of the parameters alone lies over the plain buffers
        if foreign := [str(key) for key, value in found[name].items() if not isinstance(value, Tensor)]:
            raise DeployError(f"its state dict holds more than tensors: {listing(foreign)}. Save plain weights.")
        if hollow := [
            str(key)
            for key, value in found[name].items()
            if value.nbytes > value.untyped_storage().nbytes() + _MOST_REPEATED_BYTES
        ]:
            raise DeployError(f"{listing(hollow)} claims more numbers than the file holds. Copy it again.")
        state = {_WRAPPER.sub("", str(key)): value for key, value in found[name].items()}
        if len(state) < len(found[name]):
            raise DeployError("its state dict holds several copies of the network. Save the one that you want.")
        weights |= state
    if averaged:
        reporter.note(f"Using the averaged (EMA) weights, under {averaged[0]!r}.")
    return without(weights, r"n_averaged$")


def _state_dicts(container: Any, path: str = "", depth: int = 2) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    if isinstance(container, Mapping) and _is_state_dict(container):
        yield path, container
    elif isinstance(container, Mapping) and depth:
        for key, value in container.items():
            yield from _state_dicts(value, f"{path}/{key}".lstrip("/"), depth - 1)


def without(weights: Weights, pattern: str) -> Weights:
    """Leave out weights that the training framework saves and does not use at test time either."""
    return {key: value for key, value in weights.items() if not re.match(pattern, key)}


def shape_of(weights: Weights, key: str) -> torch.Size:
    """The shape of a convolution's weight, from which a layer's width is read."""
    if key not in weights:
        raise DeployError(f"it lacks the weight {key}. Give the complete checkpoint.")
    if weights[key].ndim != 4 or not weights[key].numel():
        raise DeployError(f"{key} is not a convolution's weight. Give the checkpoint as training saved it.")
    return weights[key].shape


def resnet_for(
    weights: Weights, renames: Renames, caffe_style: bool = False, ceil_pool: bool = False, levels: int = 0
) -> ResNet:
    """The ResNet whose depth and widths the weights show."""

    def theirs(key: str) -> str:
        return renamed(f"backbone.{key}.weight", renames)

    stem_width, width = (shape_of(weights, theirs(key))[0] for key in ("conv1", "layer1.0.conv1"))
    counts = tuple(sum(theirs(f"layer{stage}.{n}.bn1") in weights for n in range(64)) for stage in range(1, 5))
    bottleneck = theirs("layer1.0.conv3") in weights
    for depth, stages in STAGES.items():
        if (stages, depth >= 50) == (counts, bottleneck):
            return ResNet(depth, width, stem_width, caffe_style, ceil_pool, levels)
    raise DeployError(f"its backbone has stages of {counts} blocks, which no ResNet has. Give the complete checkpoint.")


def hourglass_for(weights: Weights, renames: Renames) -> Hourglass:
    """The hourglass whose levels and widths the weights show."""
    blocks = [f"kps.0.{'low2.' * level}up1.0.conv1" for level in range(MOST_LEVELS)]
    blocks = blocks[:1] + [key for key in blocks[1:] if renamed(f"backbone.{key}.weight", renames) in weights]
    blocks.append(f"kps.0.{'low2.' * len(blocks)}0.conv1")
    stem_width, channels, *widths = (
        shape_of(weights, renamed(f"backbone.{key}.weight", renames))[0]
        for key in ("pre.0.conv", "cnvs.0.conv", *blocks)
    )
    return Hourglass(stem_width, widths, channels)


def load_strictly(network: Network, weights: Weights, renames: Renames) -> None:
    """Fill `network`, whose tensors may be on the meta device."""
    wanted = {renamed(key, renames): (key, tensor) for key, tensor in network.state_dict().items()}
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
            cure = "Give the FP32 file" if tensor.dtype == torch.float16 else "Training diverged: use an earlier one"
            raise DeployError(f"{theirs} holds NaN or infinity. {cure}.")
    network.load_state_dict(state, assign=True)
    network.set_normalisation(network.normalisation)
    network.eval().requires_grad_(False)


def renamed(key: str, renames: Renames) -> str:
    for ours, theirs in renames:
        key = re.sub(ours, theirs, key)
    return key


def _is_state_dict(mapping: Mapping[Any, Any]) -> bool:
    """Whether it has weights of its own, and not just a stray tensor such as a loss."""
    return any(isinstance(value, Tensor) and "." in str(key) for key, value in mapping.items())
