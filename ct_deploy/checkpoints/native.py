"""Our own checkpoints, which `train` and `compress` write. They load with `weights_only=True`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, load_strictly
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.blueprint import Blueprint, fit_widths
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import StrPath, check_output, staged
from ct_deploy.runtime.spec import Spec

HINTS = ()
FORMAT_VERSION = 1
_SUFFIXES = (".pth", ".pt", ".ckpt")

_VERSION_KEY = "ct_deploy_format"
_MAX_BLUEPRINT_LENGTH = 2000


def check_name(output: Path, *inputs: StrPath | None) -> None:
    if output.suffix.lower() not in _SUFFIXES or output.is_dir():
        raise DeployError(
            f"The output is a checkpoint, for `export` to read. Give a name that ends in .pth, not {output}."
        )
    check_output(output, _SUFFIXES, *inputs)


def stored_weights(network: Assembly) -> Weights:
    """Kernels are kept in half precision. Whatever is reported of a checkpoint is measured on these."""
    return {
        key: tensor.to("cpu", torch.float16 if tensor.ndim == 4 else tensor.dtype, copy=True).contiguous()
        for key, tensor in network.state_dict().items()
    }


def write(network: Assembly, spec: Spec, path: Path) -> None:
    blueprint = msgspec.json.encode(Blueprint.of(network)).decode()
    weights = {key: value for key, value in stored_weights(network).items() if value.is_floating_point()}
    with staged(path) as draft, draft.open("wb") as file:
        torch.save(
            {_VERSION_KEY: FORMAT_VERSION, "spec": spec.to_json(), "network": blueprint, "state_dict": weights}, file
        )


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return isinstance(container.get(_VERSION_KEY), int)


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    if container[_VERSION_KEY] > FORMAT_VERSION:
        raise DeployError("it was written by a newer ct-deploy. Upgrade ct-deploy to use it.")
    spec = Spec.from_json(container.get("spec", ""), "it")
    try:
        blueprint = msgspec.json.decode(container["network"][:_MAX_BLUEPRINT_LENGTH], type=Blueprint)
        network = _filled(blueprint, weights, spec)
    except DeployError:
        raise
    except Exception as error:  # the parts' arguments are the file's, and each part refuses in its own way
        raise DeployError(f"its description of the network is damaged ({first_line(error)}). Copy it again.") from error
    kind, arguments = blueprint.backbone
    return Reading(
        network,
        family=spec.family,
        description=f"ct-deploy {spec.family}, {arguments[0] if kind == 'timm' else kind}",
        class_names=spec.class_names,
        framing=spec.framing,
        top_k=spec.top_k,
        training_size=spec.training_size,
        suppression=spec.suppression,
        category_ids=spec.category_ids,
    )


def _filled(blueprint: Blueprint, weights: Weights, spec: Spec) -> Assembly:
    def fill(network: Assembly) -> Assembly:
        fit_widths(network, weights)
        load_strictly(network, weights, renames=[])
        return network

    with torch.device("meta"):  # nothing is allocated until the weights have been seen to fit
        network = blueprint.construct()
    network = fill(network)
    if any(buffer.is_meta for buffer in network.buffers()):  # some of timm's layers have constants of their own
        network = fill(blueprint.construct())
    side = min(spec.framing.multiple, 128)
    maps, head = network(network.normalise(torch.zeros(1, side, side, 3))), network.head
    if next(iter(maps.values())).shape[1:] != (head.classes, side / head.stride, side / head.stride):
        raise ValueError("the heatmap is not the one described")
    network.decode(maps, spec.top_k)
    return network
