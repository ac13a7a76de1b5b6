"""Stopping between two pictures, so that what has been written stays valid."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yield a list that gets the number of the first Ctrl-C or SIGTERM. A second one acts as it did before."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def remember(number: int, _: object) -> None:
        received.append(number)
        restore()

    before = {number: signal.signal(number, remember) for number in _SIGNALS}
    try:
        yield received
    finally:
        restore()
