"""Timing contenders side by side."""

import time
from collections.abc import Callable, Sequence

from ct_deploy.runtime.framing import Pixels

_SETTLING_SECONDS = 0.05  # for the last contender's threads to stop spinning


def race(
    contenders: Sequence[Callable[[Pixels], object]], frames: Sequence[Pixels], rounds: int, calls: int = 3
) -> list[list[float]]:
    """Each one's milliseconds. They take turns, so a busy moment falls on all alike; a turn starts with a warm-up."""
    times: list[list[float]] = [[] for _ in contenders]
    for turn in range(rounds):
        for detect, its_times in zip(contenders, times, strict=True):
            time.sleep(_SETTLING_SECONDS)
            detect(frames[0])
            for index in range(calls * turn, calls * (turn + 1)):
                start = time.perf_counter()
                detect(frames[index % len(frames)])
                its_times.append(1000 * (time.perf_counter() - start))
    return times
