"""Narrower networks, in the order in which they lose the least for the arithmetic that they save."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ct_deploy.compress.chains import cut, find_chains
from ct_deploy.compress.distilling import map_losses
from ct_deploy.compress.ranking import Ranking, rank_channels
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.blocks import DeformableConv
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.training.hardware import Hardware

_LEAST_SHARE = 1 / 8  # of a layer's channels
_PROBE_BATCHES = 2


class Pruner:
    def __init__(self, original: Assembly, crops: Sequence[Tensor], hardware: Hardware, reporter: Reporter) -> None:
        self._original, self._hardware = original, hardware
        self._costs = _multiplications(original, crops[0].shape[1])
        chains = [chain for chain in find_chains(original) if chain.writer in self._costs]
        hardware.take(teacher := copy.deepcopy(original))
        with reporter.step("Ranking channels"):
            self._rankings = rank_channels(teacher, chains, partial(self._maps, teacher, crops))
        expected = self._maps(teacher, crops[:_PROBE_BATCHES])
        rankings = reporter.track(self._rankings, "Finding sensitive layers", len(chains))
        harms = [self._harms(ranking, crops[:_PROBE_BATCHES], expected) for ranking in rankings]
        self._plans = list(self._narrower_and_narrower(harms))

    def pruned(self, share: float) -> tuple[Assembly, float]:
        """The best network with at most this share of the arithmetic, or the smallest; and its share."""
        widths = next((widths for widths in self._plans if self._share(widths) <= share), self._plans[-1])
        return self._with(dict(enumerate(widths))), self._share(widths)

    def _with(self, widths: Mapping[int, int]) -> Assembly:
        network = copy.deepcopy(self._original)
        for index, width in widths.items():
            if width < len((ranking := self._rankings[index]).order):
                cut(network, ranking.chain, *ranking.refit(width))
        return network

    @torch.no_grad()
    def _maps(self, network: Assembly, crops: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        return [self._hardware.run(network, batch) for batch in crops]

    def _harms(self, ranking: Ranking, crops: Sequence[Tensor], expected: list[dict[str, Tensor]]) -> list[float]:
        """By width: the layer's own error, scaled by what an error of that size does to the network's maps."""
        width = max(1, len(ranking.order) * 3 // 8)
        cut(trial := copy.deepcopy(self._original), ranking.chain, *ranking.refit(width))
        self._hardware.take(trial)
        pairs = zip(self._maps(trial, crops), expected, strict=True)
        harm = sum(float(loss) for pair in pairs for loss in map_losses(*pair).values())
        return (ranking.errors * harm / ranking.errors[width].clamp(min=1e-20)).tolist()

    def _narrower_and_narrower(self, harms: Sequence[Sequence[float]]) -> Iterator[list[int]]:
        widths = [len(ranking.order) for ranking in self._rankings]
        while True:
            yield widths
            moves, share = [], self._share(widths)
            for index, (width, harm) in enumerate(zip(widths, harms, strict=True)):
                step = 16 if len(harm) > 32 else 4  # integer kernels work on blocks of 16 channels
                narrower = (width - 1) // step * step
                if narrower >= _LEAST_SHARE * (len(harm) - 1):
                    moved = [*widths[:index], narrower, *widths[index + 1 :]]
                    moves.append(((harm[narrower] - harm[width]) / (share - self._share(moved)), moved))
            if not moves:
                return
            widths = min(moves)[1]

    def _share(self, widths: Sequence[int]) -> float:
        costs = dict(self._costs)
        for ranking, width in zip(self._rankings, widths, strict=True):
            for name in {ranking.chain.writer, *ranking.chain.between, *ranking.chain.readers} & costs.keys():
                costs[name] *= width / len(ranking.order)
        return sum(costs.values()) / sum(self._costs.values())


@torch.no_grad()
def _multiplications(network: Assembly, side: int) -> dict[str, float]:
    """For each convolution that runs on whole maps. The size and offset heads run only at the peaks."""
    counts: dict[str, float] = {}

    def count(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> None:
        counted = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else result
        counts[name] = layer.get_parameter("weight").numel() * counted[0, 0].numel()

    copied = copy.deepcopy(network)
    for name, layer in copied.named_modules():
        at_peaks = name.startswith("heads.") and not name.startswith("heads.heatmap")
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | DeformableConv) and not at_peaks:
            layer.register_forward_hook(partial(count, name))
    copied(torch.zeros(1, 3, side, side))
    return counts
