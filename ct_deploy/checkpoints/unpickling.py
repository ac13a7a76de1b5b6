"""Reading a file that `torch.save` wrote, without letting it run code.

`torch.load(weights_only=True)` refuses what training frameworks save, and allowing their classes would mean
allowing `getattr`. Here the pickle gets the few functions that rebuild tensors, and an inert stand-in for any
other name that it asks for. Nothing is ever imported on its behalf.
"""

import codecs
import collections
import io
import pickle
import types
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import opened

MAX_MEGABYTES = 20_000

_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor"): torch._utils._rebuild_tensor,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],  # how protocol 2 stores bytes
}
# Stand-ins make these harmless too, but no honest checkpoint names them, and its owner should know.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "socket", "shutil", "runpy", "pty", "importlib", "sys"}
_HOSTILE_BUILTINS = {"eval", "exec", "execfile", "compile", "open", "__import__"}


class Inert:
    """Takes whatever a pickle does to an object, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...
    def __setitem__(self, *_: object) -> None: ...
    def append(self, _: object) -> None: ...
    def extend(self, _: object) -> None: ...
    def add(self, _: object) -> None: ...
    def __call__(self, *_: object) -> "Inert":
        return Inert()


class _Unpickler(pickle._Unpickler):
    """The one written in Python: one damaged length or memo index makes the one in C take gigabytes."""

    def __init__(self, file: BinaryIO, **options: Any) -> None:
        start, end = file.tell(), file.seek(0, io.SEEK_END)
        file.seek(start)
        bounded = types.SimpleNamespace(read=lambda count: file.read(min(count, end)), readline=file.readline)
        super().__init__(bounded, **options)
        self.dispatch = {**self.dispatch, pickle.BYTEARRAY8[0]: self.dispatch[pickle.BINBYTES8[0]]}  # type: ignore[misc]

    def find_class(self, module: str, name: str) -> Any:
        if rebuild := _REBUILDERS.get((module, name)):
            return lambda *arguments: rebuild(*arguments)  # a throwaway, since a pickle can set attributes on it
        if module.split(".")[0] in _HOSTILE_MODULES or ("builtin" in module and name in _HOSTILE_BUILTINS):
            raise DeployError(f"it tries to run code ({module}.{name}). Nothing was run. Do not load it with PyTorch")
        return type("Inert", (Inert,), {})


_PICKLE = types.SimpleNamespace(
    __name__="ct_deploy", Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def read_container(path: Path) -> Any:
    """The object that was saved, with its tensors on the CPU and `Inert` in place of foreign objects."""
    with opened(path, "checkpoint", MAX_MEGABYTES) as file:
        try:
            if _is_safetensors(file):
                return safetensors.torch.load_file(path)
            _check_kind(file)
            file.seek(0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", pickle_module=_PICKLE, weights_only=False)
        except DeployError as error:
            raise DeployError(f"Cannot use {path}: {error}.") from error
        except Exception as error:  # a damaged pickle can raise anything
            raise DeployError(
                f"{path} is damaged or cut short ({first_line(error)}). Copy or download it again."
            ) from error


def _is_safetensors(file: BinaryIO) -> bool:
    """It starts with the length of a JSON header."""
    start = file.read(9)
    file.seek(0)
    return start[4:] == b"\0\0\0\0{"


def _check_kind(file: BinaryIO) -> None:
    """Let only `torch.save`'s two formats through: `torch.load` hands others to loaders that we do not control."""
    start = file.read(512)
    if start.startswith(b"version https://git-lfs"):
        raise DeployError("it is a Git LFS pointer, not the weights. Run `git lfs pull` where it came from")
    if start.startswith(b"PK\x03\x04"):
        # torch's own reader, so that both see the same members.
        file.seek(0)
        if not zipfile.is_zipfile(file):
            raise EOFError("the archive has no end")
        if not any(name.endswith("data.pkl") for name in zipfile.ZipFile(file).namelist()):
            raise DeployError("it is a zip archive of other files. Unpack it, and give the checkpoint inside")
        file.seek(0)
        if "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
            raise DeployError("it is a TorchScript program. Give the checkpoint that training saved")
    elif not start.startswith(pickle.PROTO) or start[257:262] == b"ustar":
        raise DeployError("it is not a PyTorch checkpoint. Give the .pth file that training saved")
