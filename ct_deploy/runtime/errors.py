"""The one exception that callers handle, and the ways in which others become it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any


class DeployError(Exception):
    """A fault that the user can cure. The message is one line, with the cause and the cure."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional part, so that a missing package names the extra that brings it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DeployError(
            f"This needs {error.name}, which is not installed. "
            f"In a checkout of ct-deploy, run: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")


def listing(names: Sequence[str], most: int = 4) -> str:
    """A few names for a message, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def given(options: Any) -> list[str]:
    """The names of a dataclass's fields that are set."""
    return [field.name for field in fields(options) if getattr(options, field.name) is not field.default]


def flag(name: str) -> str:
    """The command line's name for a field."""
    return f"--{name.replace('_', '-')}"
