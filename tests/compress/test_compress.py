"""Timing is replaced by a clock that counts multiplications, so that no result depends on the machine's load."""

import json
import re
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ct_deploy.compress import distilling, sizing
from ct_deploy.compress.pruning import _multiplications
from tests.support.relatives import write_checkpoint


@pytest.fixture
def compress(made, command, monkeypatch):
    def run(*options, steps, **expected):
        monkeypatch.setattr(sizing, "trace", lambda network, _: network)
        monkeypatch.setattr(
            sizing, "write_stand_in", lambda network, *_: 2 + sum(_multiplications(network, 64).values()) / 1e6
        )
        monkeypatch.setattr(sizing, "quickest_times", lambda times, *_, **__: times)
        ticks = count(step=6e6 / steps)
        monkeypatch.setattr(distilling, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
        common = "--calib", made / "calib", "-o", "small.pth", "--minutes", 1e5, "--threads", 1
        return command("compress", made / "toy.pth", *common, *options, **expected)

    return run


def test_a_smaller_checkpoint_that_keeps_its_ap(made, command, compress):
    labels = "--images", made / "val", "--annotations", made / "val.json"
    printed = compress("--speedup", 1.6, *labels, "--max-drop", 3, steps=120)
    assert 1.6 <= float(re.search(r"([\d.]+)x the original", printed.out)[1]) < 1.75
    before, after = (
        sum(map(torch.numel, torch.load(path, weights_only=True)["state_dict"].values()))
        for path in (made / "toy.pth", "small.pth")
    )
    assert after < 0.6 * before
    command("export", "small.pth")
    [result] = json.loads(command("eval", "models/small.onnx", *labels, "--json", "-").out)
    assert f"AP {result['accuracy']['ap']:.2f} against" in printed.out
    assert "exists" in compress(steps=1, status=1).error


def test_a_result_that_fails_the_gate_is_kept_under_another_name(compress):
    assert "small.rejected.pth" in compress("--min-agreement", 99.9, steps=2, status=1).error
    compress("--min-agreement", 99.9, steps=2, status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["small.rejected.pth", "small.rejected1.pth"]


def test_a_speed_out_of_reach_is_refused_before_distilling(compress):
    printed = compress("--speedup", 10, steps=2, status=1)
    assert "At its narrowest" in printed.error
    assert "Distilling" not in printed.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("goal", [1.2, 2, 3])
@pytest.mark.parametrize("first_reading", [0.75, 1, 1.02])
def test_one_noisy_timing_does_not_make_it_prune_far_too_much(goal, first_reading):
    speeds = {}
    while (share := sizing._next_share(speeds, goal)) is not None:
        speeds[share] = (1 if speeds else first_reading) / (0.18 + 0.82 * share)
    assert goal <= speeds[max(share for share, speed in speeds.items() if speed >= goal)] < 1.09 * goal


def test_another_family_is_refused(made, command, tmp_path):
    arguments = write_checkpoint("csp", tmp_path / "m.pth"), "--calib", made / "calib", "-o", "small.pth"
    assert "takes CenterNet" in command("compress", *arguments, status=1).error
