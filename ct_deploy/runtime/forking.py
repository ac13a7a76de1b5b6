"""What an engine does in a forked child, which inherits its objects but neither its threads nor CUDA."""

import ctypes
import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch_forks(engine: ForkAware) -> None:
    _watched.add(engine)


def leak(inherited: object) -> None:
    """Never free it, not even at exit: its destructor would hang or crash."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _tell_engines() -> None:
    for engine in _watched:
        engine.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_engines)

CUDA_AFTER_FORK = "CUDA does not survive a fork. Load the detector in the worker, after it has forked, and not before."
