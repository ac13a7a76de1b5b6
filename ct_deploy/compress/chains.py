"""The places where channels can be removed, and removing them."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from ct_deploy.networks.blocks import DeformableConv
from ct_deploy.networks.blueprint import fit_widths
from ct_deploy.runtime.errors import DeployError, first_line

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
_POINTWISE = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Identity, nn.Dropout)


@dataclass(frozen=True)
class Chain:
    """Channels that one convolution writes and only other convolutions read. Layers go by their names."""

    writer: str
    between: tuple[str, ...]
    """Batch norms and depthwise convolutions, which treat each channel on its own."""
    readers: dict[str, str | None]
    """Each with the batch norm that follows it."""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        ours = isinstance(m, (*_CONVOLUTIONS, DeformableConv, nn.BatchNorm2d))
        return ours or super().is_leaf_module(m, module_qualified_name)


def find_chains(network: nn.Module) -> list[Chain]:
    """A residual sum or a concatenation ends none, so the widths that blocks hand on stay as they are."""
    try:
        nodes = _Tracer().trace(network).nodes
    except Exception as error:  # a forward that tracing cannot follow fails in its own way
        raise DeployError(f"This network's layers cannot be followed ({first_line(error)}). Use INT8 alone.") from error
    calls = Counter(node.target for node in nodes if node.op == "call_module")

    def layer(node: fx.Node) -> nn.Module | None:
        module = network.get_submodule(str(node.target)) if node.op == "call_module" else None
        return module if calls[node.target] == 1 or isinstance(module, _POINTWISE) else None

    def is_full(node: fx.Node, *more: type) -> bool:
        return isinstance(layer(node), (*_CONVOLUTIONS, *more)) and getattr(layer(node), "groups", 0) == 1

    def is_channelwise(node: fx.Node) -> bool:
        if isinstance(module := layer(node), nn.Conv2d):
            return 1 < module.groups == module.in_channels == module.out_channels
        return isinstance(module, (nn.BatchNorm2d, *_POINTWISE))

    def norm_after(node: fx.Node) -> str | None:
        return next((str(user.target) for user in node.users if isinstance(layer(user), nn.BatchNorm2d)), None)

    chains = []
    for node in nodes:
        if is_full(node, DeformableConv):
            path = [node]
            while len(users := list(path[-1].users)) == 1 and is_channelwise(users[0]):
                path += users
            if users and all(map(is_full, users)):
                between = tuple(str(step.target) for step in path[1:] if not isinstance(layer(step), _POINTWISE))
                chains.append(Chain(node.target, between, {str(user.target): norm_after(user) for user in users}))
    return chains


def outputs_first(layer: nn.Module, weight: Tensor) -> Tensor:
    """A view (outputs, inputs, rows, columns) of a kernel of this layer, or back again."""
    return weight.transpose(0, 1) if isinstance(layer, nn.ConvTranspose2d) else weight


@torch.no_grad()
def cut(network: nn.Module, chain: Chain, kept: list[int], stand_ins: Tensor) -> None:
    """Keep these channels. The readers take every old one as a mix of them, by `stand_ins` (old, kept)."""
    weights = network.state_dict()
    for name in chain.writer, *chain.between:
        layer = network.get_submodule(name)
        for key, tensor in layer.state_dict().items():
            if tensor.ndim == 4 and "." not in key:
                weights[f"{name}.{key}"] = outputs_first(layer, outputs_first(layer, tensor)[kept])
            elif tensor.ndim == 1 and "." not in key:
                weights[f"{name}.{key}"] = tensor[kept]
    for name in chain.readers:
        layer, key = network.get_submodule(name), f"{name}.weight"
        mixed = torch.einsum("oihw,ik->okhw", outputs_first(layer, weights[key]), stand_ins.to(weights[key]))
        weights[key] = outputs_first(layer, mixed)
    fit_widths(network, weights)
    network.load_state_dict(weights)
