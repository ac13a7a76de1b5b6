"""What an artifact says about itself: all that is needed to run it, and what was measured on it."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.framing import Framing, Placement, Size, size_text
from ct_deploy.runtime.suppression import Suppression

FORMAT_VERSION = 1
METADATA_KEY = "ct_deploy.spec"
MAX_TOP_K = 3840  # TensorRT's limit
MAX_BATCH = 256
INPUT = "images"
OUTPUTS = ("boxes", "scores", "labels")

Precision: TypeAlias = Literal["fp32", "fp16", "int8"]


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
    made_up: bool = False
    """The build was given no pictures, so the gate drew its own."""

    @property
    def passed(self) -> bool:
        return self.value >= self.least

    def describe(self) -> str:
        if self.measure == "ap":
            return (
                f"AP {self.value:.2f} against {self.reference:.2f} in FP32 on {self.images} images "
                f"(may drop {self.reference - self.least:.2f})"
            )
        images = f"{self.images} {'made-up ' * self.made_up}images"
        return f"agreement with FP32 {self.value:.1f}% on {images} (needs {self.least:g}%)"


@dataclass(frozen=True)
class Profile:
    """The inputs that a TensorRT plan takes."""

    smallest: Size
    usual: Size
    largest: Size
    max_batch: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = 1

    def check(self, placement: Placement) -> None:
        (width, height), smallest, largest = placement.canvas, self.smallest, self.largest
        if not (smallest[0] <= width <= largest[0] and smallest[1] <= height <= largest[1]):
            raise DeployError(
                f"A {size_text(placement.image)} image needs a canvas of {width}x{height}, and the plan takes "
                f"{self.describe()}. Build it with a wider --min-size and --max-size, or with one --size."
            )

    def describe(self) -> str:
        sizes = " to ".join(dict.fromkeys(map(size_text, (self.smallest, self.largest))))
        return f"{sizes}, {'one at a time' if self.max_batch == 1 else f'up to {self.max_batch} at a time'}"


@dataclass(frozen=True)
class Spec:
    family: str
    class_names: Annotated[tuple[str, ...], Meta(min_length=1)]
    framing: Framing
    top_k: Annotated[int, Meta(ge=1, le=MAX_TOP_K)]
    category_ids: tuple[int, ...] | None = None
    """Each class's COCO category id, where known."""
    training_size: Size | None = None
    any_size: bool = True
    """Whether the graph would also run on canvases other than a fixed one."""
    suppression: Suppression | None = None
    precision: Precision = "fp32"
    engine: str | None = None
    """The engine that the artifact was tuned for. None is a portable export."""
    source_sha256: str = ""
    proof: Proof | None = None
    verdict: Verdict | None = None
    profile: Profile | None = None
    """For TensorRT: in a plan, and in the ONNX file that is prepared for one."""
    plan: str | None = None
    """In a plan: the TensorRT that built it, and for which GPU."""

    def __post_init__(self) -> None:
        if (self.engine == "trt") != (self.profile is not None) or (self.plan and self.engine != "trt"):
            raise ValueError("a profile and a plan belong to the engine trt")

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
