"""All that commands print. Results go to standard output, everything else to standard error."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO, TypeVar

import cv2

from ct_deploy.runtime.reporter import Reporter

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

# Control characters, line separators, direction overrides, and the stray bytes of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """The text with escapes for whatever would steer a terminal. Class and file names come from anywhere."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def complain(text: str) -> None:
    say(f"error: {text}", sys.stderr)


@contextmanager
def log_to_terminal() -> Iterator[None]:
    """Show our own log, such as the notes of a build on first use. Hide OpenCV's, which only repeats our errors."""

    said: set[str] = set()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in said:  # TensorRT repeats itself for every layer
                said.add(message)
                say(message, sys.stderr)

    logger, handler = logging.getLogger("ct_deploy"), Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # OpenCV 4.8 has it at the top
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def table(rows: Sequence[Sequence[str]], stream: TextIO | None = None, numbers: bool = True) -> None:
    """Columns that are never wrapped or cut. With `numbers`, all but the first are flush right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [
            cell.rjust(width) if numbers and index else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        say("  ".join(padded).rstrip(), stream)


class TerminalReporter(Reporter):
    """Progress bars on a terminal. In a log, a line as each piece of work starts."""

    def __init__(self) -> None:
        self._last_title = ""

    def note(self, text: str) -> None:
        say(text, sys.stderr)

    @contextmanager
    def step(self, title: str) -> Iterator[Callable[[str], None]]:
        if not sys.stderr.isatty():
            self._announce(title)
            yield lambda _: None
            return
        with _progress(counted=False) as progress:
            task = progress.add_task(plain(title), total=None)
            yield lambda detail: progress.update(task, description=plain(f"{title}: {detail}"))

    def track(self, items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
        if not sys.stderr.isatty():
            self._announce(title)
            yield from items
            return
        with _progress(counted=True) as progress:
            yield from progress.track(items, total=total, description=plain(title))

    def _announce(self, title: str) -> None:
        if title != self._last_title:
            self.note(f"{title}...")
        self._last_title = title


def _progress(counted: bool) -> "Progress":
    from rich import progress
    from rich.console import Console

    clock = (
        [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()] if counted else [progress.TimeElapsedColumn()]
    )
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *clock,
        console=Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
