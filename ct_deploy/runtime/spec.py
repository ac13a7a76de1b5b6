"""What an artifact says about itself: all that is needed to run it, and what was measured on it."""

import json
import mmap
from dataclasses import asdict, dataclass
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import StrPath, opened
from ct_deploy.runtime.framing import Framing, Size

FORMAT_VERSION = 1
METADATA_KEY = "ct_deploy.spec"
MAX_TOP_K = 3840  # TensorRT's limit
INPUT = "images"
OUTPUTS = ("boxes", "scores", "labels")

Precision: TypeAlias = Literal["fp32", "fp16", "int8"]

_OPENING = b'{"ct_deploy_format":'
_MAX_SPEC_BYTES = 16 << 20


@dataclass(frozen=True)
class Proof:
    """How far the exported graph's detections were from PyTorch's."""

    images: int
    boxes: int
    box_difference: float
    """The largest, in pixels."""
    score_difference: float


@dataclass(frozen=True)
class Verdict:
    """What the gate measured on a built model, beside the FP32 model on the same canvas."""

    measure: Literal["agreement", "ap"]
    """Both run from 0 to 100. The FP32 model's agreement with itself is 100."""
    images: int
    reference: float
    value: float
    least: float
    """The lowest value that passes."""
    lowered_share: float = 0.0
    """The share of the network's multiplications that run in the lower precision."""
    float_layers: tuple[str, ...] = ()
    """The layers that were kept in a higher precision so that the model would pass."""

    @property
    def passed(self) -> bool:
        return self.value >= self.least

    def describe(self) -> str:
        if self.measure == "ap":
            return (
                f"AP {self.value:.2f} against {self.reference:.2f} in FP32 on {self.images} images "
                f"(may drop {self.reference - self.least:.2f})"
            )
        return f"agreement with FP32 {self.value:.1f}% on {self.images} images (needs {self.least:g}%)"


@dataclass(frozen=True)
class Spec:
    family: str
    class_names: Annotated[tuple[str, ...], Meta(min_length=1)]
    framing: Framing
    top_k: Annotated[int, Meta(ge=1, le=MAX_TOP_K)]
    category_ids: tuple[int, ...] | None = None
    """Each class's COCO category id, where known."""
    training_size: Size | None = None
    precision: Precision = "fp32"
    engine: str | None = None
    """The engine that the artifact was tuned for. None is a portable export."""
    source_sha256: str = ""
    proof: Proof | None = None
    verdict: Verdict | None = None

    def to_json(self) -> str:
        return json.dumps({"ct_deploy_format": FORMAT_VERSION, **asdict(self)}, separators=(",", ":"))

    @staticmethod
    def from_json(text: str, origin: StrPath) -> "Spec":
        """Parse the spec that `text` starts with. `origin` is the file to name in errors."""
        try:
            fields, _ = json.JSONDecoder().raw_decode(text)
            if fields["ct_deploy_format"] > FORMAT_VERSION:
                raise DeployError(f"{origin} was written by a newer ct-deploy. Upgrade ct-deploy to use it.")
            return msgspec.convert(fields, Spec)
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
            raise DeployError(f"The spec in {origin} is damaged ({first_line(error)}). Export it again.") from error


def read_spec(path: StrPath) -> Spec:
    """Find the spec in an artifact's bytes, which takes neither onnx nor an engine, nor loading the weights."""
    with opened(path, "model") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.rfind(_OPENING)
        if start >= 0:
            return Spec.from_json(data[start : start + _MAX_SPEC_BYTES].decode("latin-1"), path)
        if data[:2] in (b"PK", b"\x80\x02"):
            raise DeployError(f"{path} is a checkpoint, not an exported model. First run: ct-deploy export {path}")
    raise DeployError(
        f"{path} holds no ct-deploy spec: it is cut short, or another tool wrote it. "
        "Make the model with `ct-deploy export`."
    )
