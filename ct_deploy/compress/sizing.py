"""How far to prune: until the INT8 build is measured to be as much faster as was asked."""

from dataclasses import replace
from pathlib import Path

from ct_deploy.build.recipes import Candidate
from ct_deploy.build.tuning import quickest_times, write_stand_in
from ct_deploy.compress.pruning import Pruner
from ct_deploy.export.tracing import trace
from ct_deploy.networks.centernet import CenterNet
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels, size_of
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Spec

_USUAL_FIXED_SHARE = 0.15  # of the time: what does not fall with the arithmetic
_CLOSE_ENOUGH = 1.08
_AIM = 1.02
_TRIES = 3


def prune_to_speed(
    original: CenterNet, pruner: Pruner, spec: Spec, image: Pixels, speedup: float, scratch: Path, reporter: Reporter
) -> tuple[CenterNet, float]:
    """The widest network that was found to be fast enough on one thread, and its speed-up."""
    framing = spec.framing.on_canvas(spec.framing.place(size_of(image)).canvas)
    timed = replace(spec, framing=framing, engine="ort", precision="int8")
    candidate = Candidate.usual(timed)

    def written(network: CenterNet, name: str) -> Path:
        with reporter.step("Timing"):
            return write_stand_in(trace(network, timed), candidate, image, scratch / name)

    before, passing = written(original, "original.onnx"), list[tuple[float, CenterNet, float]]()
    slope, tried = 1 - _USUAL_FIXED_SHARE, set[float]()
    while not passing or (len(tried) < _TRIES and passing[-1][2] > _CLOSE_ENOUGH * speedup):
        wanted = 1 - (1 - 1 / (_AIM * speedup)) / slope
        network, share = pruner.pruned(wanted if passing else min([wanted, *(0.97 * old for old in tried)]))
        if share in tried:
            break
        tried.add(share)
        slow, fast = quickest_times([before, written(network, "pruned.onnx")], image, threads=1)
        reporter.note(
            f"With {share:.0%} of the arithmetic, INT8 takes {fast:.1f} ms for {slow:.1f}: {slow / fast:.2f}x"
        )
        if slow / fast >= speedup:
            passing.append((share, network, slow / fast))
        slope = max((1 - fast / slow) / max(1 - share, 1e-3), 0.1)
    if not passing:
        raise DeployError(
            f"At its narrowest this network is {slow / fast:.2f}x as fast, not {speedup:g}x. "
            "Give a lower --speedup, or a smaller canvas with --size."
        )
    return max(passing, key=lambda one: one[0])[1:]
