"""Where an artifact keeps its spec. Reading it takes neither onnx nor an engine, nor a GPU.

An ONNX file has it as JSON in its metadata. A plan must stay a plain plan, so it has it compressed as the network's
name, or, if that is too long, in a file beside it.
"""

import base64
import hashlib
import json
import mmap
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath, opened, read_text
from ct_deploy.runtime.spec import Spec

_SPEC_OPENING = b'{"ct_deploy_format":'
_NAME_OPENING = "ct-deploy-spec:"
_MAX_JSON_BYTES = 16 << 20
_MAX_NAME_LENGTH = 4095


def read_spec(path: StrPath) -> Spec:
    with _mapped(path) as data:
        if text := _from(data, _SPEC_OPENING) or _from_name(data) or _from_sidecar(data, sidecar_of(Path(path))):
            return Spec.from_json(text, path)
        if data[:2] in (b"PK", b"\x80\x02"):
            raise DeployError(f"{path} is a checkpoint, not an exported model. First run: ct-deploy export {path}")
    raise DeployError(
        f"{path} holds no ct-deploy spec: it is cut short, or another tool wrote it, or the {Path(path).name}.json "
        "that belongs beside it is missing. Make it again with `ct-deploy export` and `build`."
    )


def read_metadata(path: StrPath, opening: bytes) -> str:
    """The text of an ONNX file from the last `opening` on, or "" if it has none."""
    with _mapped(path) as data:
        return _from(data, opening)


def plan_name(spec: Spec) -> str | None:
    """The network name that carries `spec`, if it fits in one."""
    name = f"{_NAME_OPENING}{base64.b64encode(zlib.compress(spec.to_json().encode(), 9)).decode()};"
    return name if len(name) <= _MAX_NAME_LENGTH else None


def sidecar_of(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")


def sidecar_text(spec: Spec, plan: bytes) -> str:
    return json.dumps({"plan_sha256": hashlib.sha256(plan).hexdigest(), **json.loads(spec.to_json())})


@contextmanager
def _mapped(path: StrPath) -> Iterator[mmap.mmap]:
    with opened(path, "model") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _from(data: mmap.mmap, opening: bytes) -> str:
    start = data.rfind(opening)
    return data[start : start + _MAX_JSON_BYTES].decode("latin-1") if start >= 0 else ""


def _from_name(data: mmap.mmap) -> str:
    start = data.find(_NAME_OPENING.encode())
    packed = re.match(rb"[^:]*:([\w+/=]+);", data[start : start + _MAX_NAME_LENGTH]) if start >= 0 else None
    try:
        return zlib.decompress(base64.b64decode(packed[1])).decode() if packed else ""
    except (zlib.error, ValueError):
        return ""


def _from_sidecar(data: mmap.mmap, sidecar: Path) -> str:
    text = read_text(sidecar, "spec", 16).strip() if sidecar.is_file() else ""
    return text if text and hashlib.sha256(data).hexdigest() in text else ""  # one left by another plan does not count
