"""Teaching a pruned network to give the original's maps, from images alone."""

import copy
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.training.hardware import Hardware
from ct_deploy.training.history import duration
from ct_deploy.training.learner import Learner
from ct_deploy.training.setup import stem_parameters

_LEARNING_RATE = 1.5e-4
_WEIGHTS = {"heatmap": 4.0, "size": 1.0, "offset": 0.25}
_REPORTS = 10


def distil(
    original: Assembly,
    pruned: Assembly,
    crops: Iterator[Tensor],
    seconds: float,
    hardware: Hardware,
    reporter: Reporter,
) -> Assembly:
    """Batch norm keeps the original's statistics, which come from far more images."""
    frozen = set(stem_parameters(pruned, 128))
    learner = Learner(pruned, {one: _LEARNING_RATE for one in pruned.parameters() if one not in frozen}, hardware)
    hardware.take(teacher := copy.deepcopy(original))
    theirs, ours = _watch_stages(teacher), _watch_stages(pruned)
    started, seen, reports, recent = time.monotonic(), 0, 0, []
    while (progress := (time.monotonic() - started) / seconds) < 1:
        batch = next(crops)
        with torch.no_grad():
            expected = hardware.run(teacher, batch)
        loss = torch.stack(list(map_losses(hardware.run(pruned, batch), expected).values())).sum()
        # The stages' features steer it early on. In the end only the maps count.
        drifts = [_drift(one, other) for one, other in zip(ours, theirs, strict=True) if one.shape == other.shape]
        ours.clear()
        theirs.clear()
        learner.step(loss + (1 - progress) ** 2 * sum(drifts) / max(len(drifts), 1), progress)
        seen += len(batch)
        recent.append(loss.detach())
        if progress * _REPORTS >= reports:
            left = duration((1 - progress) * seconds)
            reporter.note(f"Distilling: loss {torch.stack(recent).mean():.4f} after {seen} crops, {left} left")
            reports, recent = int(progress * _REPORTS) + 1, []
    return learner.average


def map_losses(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """KL on the heatmap, and L1 on the other maps where the original sees an object. Sizes count relatively."""
    scores = expected["heatmap"].sigmoid()
    ours, least = (
        functional.binary_cross_entropy_with_logits(maps["heatmap"], scores, reduction="sum")
        for maps in (found, expected)
    )
    losses = {"heatmap": (ours - least) / scores.sum().clamp(min=1)}
    attention = scores.amax(dim=1, keepdim=True) ** 2
    for name in expected.keys() - {"heatmap"}:
        errors = (found[name] - expected[name]).abs() / (expected[name].abs() + 2 if name == "size" else 1)
        losses[name] = (errors.mean(dim=1, keepdim=True) * attention).sum() / attention.sum().clamp(min=1)
    return {name: _WEIGHTS[name] * loss for name, loss in sorted(losses.items())}


def _watch_stages(network: Assembly) -> list[Tensor]:
    """A list that gets what each stage of the backbone gives."""
    features: list[Tensor] = []

    def keep(_: nn.Module, __: object, result: Tensor | list[Tensor]) -> None:
        features.extend([result] if isinstance(result, Tensor) else result)

    for stage in network.backbone.children():
        if list(stage.children()):
            stage.register_forward_hook(keep)
    return features


def _drift(ours: Tensor, theirs: Tensor) -> Tensor:
    return functional.mse_loss(ours, theirs).float() / theirs.square().mean().float().clamp(min=1e-6)
