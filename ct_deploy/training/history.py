"""What each epoch gave, in words and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ct_deploy.runtime.files import staged


@dataclass(frozen=True)
class Epoch:
    number: int
    losses: dict[str, float]
    seconds: float
    waiting_seconds: float
    """For data."""
    ap: float | None = None
    ap50: float | None = None


def best_of(history: Sequence[Epoch]) -> Epoch | None:
    """The latest of those with the highest AP."""
    validated = [epoch for epoch in reversed(history) if epoch.ap is not None]
    return max(validated, key=lambda epoch: epoch.ap or 0, default=None)


def progress_line(history: Sequence[Epoch], epochs: int) -> str:
    last, recent = history[-1], history[-10:]
    left = (epochs - last.number) * sum(epoch.seconds for epoch in recent) / len(recent)
    parts = [f"epoch {last.number}/{epochs}", f"loss {sum(last.losses.values()):.3f}"]
    if last.ap is not None:
        parts.append(f"AP {last.ap:.2f}{', saved' if best_of(history) is last else ''}")
    return "  ".join([*parts, f"{duration(left)} left"] if last.number < epochs else parts)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def plot(history: Sequence[Epoch], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which has global state and may want a screen

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, accuracy = figure.subplots(1, 2, sharex=True)
    for name in history[0].losses:
        losses.plot([epoch.number for epoch in history], [epoch.losses[name] for epoch in history], ".-", label=name)
    validated = [epoch for epoch in history if epoch.ap is not None]
    for name in "ap", "ap50":
        values = [getattr(epoch, name) for epoch in validated]
        accuracy.plot([epoch.number for epoch in validated], values, ".-", label=name.upper())
    for axes, title in (losses, "training loss"), (accuracy, "validation"):
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.legend()
    with staged(path) as draft:
        figure.savefig(draft)
