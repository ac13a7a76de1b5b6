"""How long work tells its caller where it stands."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Reporter:
    """Says nothing. The command line's subclass draws on standard error."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    @contextmanager
    def step(self, title: str) -> Iterator[Callable[[str], None]]:
        """Work of unknown length. Yields a function that takes what it is doing now."""
        yield lambda _: None

    def track(self, items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
        """Work that is done item by item."""
        yield from items


SILENT = Reporter()
