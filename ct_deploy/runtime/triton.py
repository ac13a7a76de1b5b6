"""NVIDIA's Triton Inference Server: a model's place in its repository, and the client's half of the work."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.engines import Outputs, without_overflow
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.framing import Pixels, Size
from ct_deploy.runtime.images import ImageInput
from ct_deploy.runtime.query import DEFAULT_THRESHOLD, Query, Threshold
from ct_deploy.runtime.spec import INPUT, METADATA_KEY, OUTPUTS, Spec

_ONNX_BATCH = 8


def write_repository(model: StrPath, repository: StrPath, name: str | None = None) -> Path:
    """Add the model to a repository as version 1, and return its folder. The name is by default the file's."""
    spec = read_spec(model)
    if spec.engine not in (None, "ort") and not spec.plan:
        raise DeployError(f"{model} is tuned for {spec.engine}. Give Triton a plan, an export or a build for ort.")
    name = re.sub(r"[^\w.-]|^\W", "_", Path(model).stem, flags=re.ASCII) if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise DeployError(f"{name!r} cannot be part of a URL and a path. Use letters, digits, '_', '.' and '-'.")
    folder = Path(repository, name)
    if folder.exists():
        raise DeployError(f"{folder} exists, and its config may have been edited. Choose another --name, or delete it.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=repository) as scratch:
        draft = Path(scratch, name)
        (draft / "1").mkdir(parents=True)
        shutil.copyfile(model, draft / "1" / ("model.plan" if spec.plan else "model.onnx"))
        (draft / "config.pbtxt").write_text(_config(spec), encoding="ascii")
        draft.rename(folder)
    return folder


def _config(spec: Spec) -> str:
    """It has no name, so the folder may be renamed."""
    most = spec.profile.max_batch if spec.profile else _ONNX_BATCH
    lead = [1] * (most == 1)  # such a plan has a static batch, which to Triton is none
    width, height = spec.framing.canvas or (-1, -1)
    tensors = [("input", INPUT, "UINT8", [height, width, 3])]
    shapes = [("FP32", [spec.top_k, 4]), ("FP32", [spec.top_k]), ("INT32", [spec.top_k])]
    tensors += [("output", name, kind, dims) for name, (kind, dims) in zip(OUTPUTS, shapes, strict=True)]
    lines = [
        f'platform: "{"tensorrt_plan" if spec.plan else "onnxruntime_onnx"}"',
        f"max_batch_size: {0 if lead else most}",
    ]
    lines += [
        f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {lead + dims} }}' for side, name, kind, dims in tensors
    ]
    if spec.engine == "ort":
        lines.append("instance_group { kind: KIND_CPU }")
    elif not lead:
        lines.append("dynamic_batching { }")
    # The JSON is ASCII, so quoting it again escapes only what protobuf's text escapes in the same way.
    lines.append(f'parameters {{ key: "{METADATA_KEY}" value {{ string_value: {json.dumps(spec.to_json())} }} }}')
    return "\n".join(lines) + "\n"


class TritonModel:
    """Frames images for a served model, and turns its answers into detections.

    `config` is what the HTTP client's `get_model_config` gives. `infer` sends the canvases as the input `images`, and
    returns the outputs `boxes`, `scores` and `labels`.
    """

    def __init__(self, config: Mapping[str, Any], infer: Callable[[Pixels], Sequence[NDArray[Any]]]) -> None:
        try:
            text = config["parameters"][METADATA_KEY]["string_value"]
        except (KeyError, TypeError) as error:
            raise DeployError("This config has no ct-deploy spec. Write the model with `ct-deploy triton`.") from error
        self.spec, self._infer = Spec.from_json(text, "the model's config"), infer

    def detect(
        self, image: ImageInput, threshold: Threshold = DEFAULT_THRESHOLD, *, tile: int | None = None
    ) -> Detections:
        return Query(self, threshold, tile).find([image])[0]

    def batch_limit(self, canvas: Size) -> int:
        return 1  # the server joins requests

    def run(self, batch: Batch) -> Outputs:
        boxes, scores, labels = self._infer(batch.canvases())
        return without_overflow((boxes, scores, labels))
