"""How far to prune: until the INT8 build is measured to be as much faster as was asked."""

from dataclasses import replace
from pathlib import Path

from ct_deploy.build.recipes import Candidate
from ct_deploy.build.tuning import quickest_times, write_stand_in
from ct_deploy.compress.pruning import Pruner
from ct_deploy.export.tracing import trace
from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels, size_of
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Spec

_USUAL_FIXED_SHARE = 0.15  # of the time: what does not fall with the arithmetic
_CLOSE_ENOUGH = 1.08
_AIM = 1.02
_MOST_TRIES = 5


def prune_to_speed(
    original: Assembly, pruner: Pruner, spec: Spec, image: Pixels, speedup: float, scratch: Path, reporter: Reporter
) -> tuple[Assembly, float]:
    """The widest network that was found to be fast enough on one thread, and its speed-up."""
    framing = spec.framing.on_canvas(spec.framing.place(size_of(image)).canvas)
    timed = replace(spec, framing=framing, engine="ort", precision="int8")
    candidate = Candidate.usual(timed)

    def written(network: Assembly, name: str) -> Path:
        with reporter.step("Timing"):
            return write_stand_in(trace(network, timed), candidate, image, scratch / name)

    before, speeds = written(original, "original.onnx"), dict[float, float]()
    while (share := _next_share(speeds, speedup)) is not None:
        network, share = pruner.pruned(share)
        if share in speeds:
            break
        slow, fast = quickest_times([before, written(network, "pruned.onnx")], image, threads=1)
        reporter.note(
            f"With {share:.0%} of the arithmetic, INT8 takes {fast:.1f} ms for {slow:.1f}: {slow / fast:.2f}x"
        )
        speeds[share] = slow / fast
    if not (passing := [share for share, speed in speeds.items() if speed >= speedup]):
        raise DeployError(
            f"At its narrowest this network is {max(speeds.values()):.2f}x as fast, not {speedup:g}x. "
            "Give a lower --speedup, or a smaller canvas with --size."
        )
    return pruner.pruned(max(passing))[0], speeds[max(passing)]


def _next_share(speeds: dict[float, float], goal: float) -> float | None:
    """The share of the arithmetic to try next, if any. No one reading, which may be noise, moves it far."""

    def work_at(speed: float) -> float:
        return max(1 / speed - _USUAL_FIXED_SHARE, 0.01) / (1 - _USUAL_FIXED_SHARE)

    def aimed_from(share: float) -> float:
        return share * min(max(work_at(_AIM * goal) / work_at(speeds[share]), 0.75), 1.33)

    passing = max((share for share, speed in speeds.items() if speed >= goal), default=None)
    if passing is None:
        return aimed_from(min(speeds)) if speeds else work_at(_AIM * goal)
    if speeds[passing] <= _CLOSE_ENOUGH * goal or len(speeds) >= _MOST_TRIES:
        return None
    failing = min((share for share in speeds if share > passing), default=None)
    return aimed_from(passing) if failing is None else (passing + failing) / 2
