"""Which of a chain's channels matter most, and how the rest are best made up from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ct_deploy.compress.chains import Chain, outputs_first

_RIDGE = 1e-4  # of the channels' mean square
_MOST_ROWS = 8192  # from one batch


@dataclass(frozen=True)
class Ranking:
    chain: Chain
    order: list[int]
    errors: Tensor
    """By the number of channels kept: the squared error that is left in what the readers write."""
    moments: Tensor
    """The mean products of the channels. They are not centred, so a mix of zeros stays zero, as padding needs."""

    def refit(self, count: int) -> tuple[list[int], Tensor]:
        """The best channels, and every channel as a least-squares mix of them."""
        kept = sorted(self.order[:count])
        return kept, torch.linalg.solve(self.moments[kept][:, kept], self.moments[kept]).T


@torch.no_grad()
def rank_channels(network: nn.Module, chains: Sequence[Chain], run_on_samples: Callable[[], object]) -> list[Ranking]:
    products: dict[str, list[Tensor]] = {chain.writer: [] for chain in chains}

    def watch(writer: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].permute(0, 2, 3, 1).flatten(0, 2)
        rows = rows[torch.randperm(len(rows))[:_MOST_ROWS]].float()
        with torch.autocast(rows.device.type, enabled=False):
            products[writer].append((rows.T @ rows).cpu().double() / len(rows))

    hooks = [
        network.get_submodule(next(iter(chain.readers))).register_forward_pre_hook(partial(watch, chain.writer))
        for chain in chains
    ]
    run_on_samples()
    for hook in hooks:
        hook.remove()
    return [_ranked(chain, torch.stack(products[chain.writer]).mean(0), _effects(network, chain)) for chain in chains]


def _effects(network: nn.Module, chain: Chain) -> Tensor:
    """(n, n): for an error e in the channels, the readers' squared error is about e' effects e."""
    columns = []
    for reader, norm in chain.readers.items():
        layer = network.get_submodule(reader)
        weight = outputs_first(layer, layer.get_parameter("weight"))
        if norm is not None:
            state = network.get_submodule(norm).state_dict()
            weight = weight * (state["weight"] / (state["running_var"] + 1e-5).sqrt()).view(-1, 1, 1, 1)
        columns.append(weight.transpose(0, 1).flatten(1).cpu().double())
    return torch.cat(columns, dim=1) @ torch.cat(columns, dim=1).T


def _ranked(chain: Chain, moments: Tensor, effects: Tensor) -> Ranking:
    """Greedily: next is the channel that explains most of what the chosen ones leave unexplained."""
    count = len(moments)
    moments = moments + (_RIDGE * moments.diag().mean() + 1e-12) * torch.eye(count)
    left, felt = moments.clone(), effects @ moments
    free, order, errors = torch.ones(count, dtype=torch.bool), [], [felt.trace()]
    for _ in range(count):
        gains = (left * felt).sum(dim=0) / left.diag()
        best = int(gains.masked_fill(~free, -torch.inf).argmax())
        shares = left[best] / left[best, best]
        left.addr_(left[:, best].clone(), shares, alpha=-1)
        felt.addr_(felt[:, best].clone(), shares, alpha=-1)
        free[best] = False
        order.append(best)
        errors.append(felt.trace().clamp(min=0))
    return Ranking(chain, order, torch.stack(errors), moments)
