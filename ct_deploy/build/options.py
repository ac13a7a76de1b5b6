"""What a user can ask of a build."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ct_deploy.measure.agreement import DEFAULT_MIN_AGREEMENT
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.spec import MAX_BATCH, Precision

DEFAULT_MAX_DROP = 0.5

TENSORRT_ONLY = ("min_size", "max_size", "max_batch", "prepare_only", "workspace", "timing_cache", "device")
FOR_THE_PLAN = ("engine", "precision", "workspace", "timing_cache", "device", "threads")
"""What may still be said when the ONNX file has been prepared."""


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    usual_max_drop: ClassVar[float] = DEFAULT_MAX_DROP
    usual_min_agreement: ClassVar[float] = DEFAULT_MIN_AGREEMENT

    calib: Path | None = None
    """An image folder or a video to calibrate on."""
    images: Path | None = None
    """Other images for the gate. Without them, it holds back some of `calib`."""
    annotations: Path | None = None
    """COCO labels of the gate's images. With them the gate measures AP, and without them agreement."""
    max_drop: float | None = None
    min_agreement: float | None = None

    def __post_init__(self) -> None:
        if self.max_drop is not None and self.annotations is None:
            raise DeployError(
                "--max-drop is in AP points, which need labels. Add --annotations, or use --min-agreement."
            )
        if self.min_agreement is not None and self.annotations is not None:
            raise DeployError("With --annotations the gate measures AP. Use --max-drop in place of --min-agreement.")
        if self.annotations is not None and not (self.images or self.calib):
            raise DeployError("--annotations needs the images that it describes. Add --images FOLDER.")
        if not all(0 <= limit <= 100 for limit in (self.ap_limit, self.agreement_limit)):
            raise DeployError("--max-drop and --min-agreement are on a scale from 0 to 100. Give a number within it.")

    @property
    def ap_limit(self) -> float:
        return self.usual_max_drop if self.max_drop is None else self.max_drop

    @property
    def agreement_limit(self) -> float:
        return self.usual_min_agreement if self.min_agreement is None else self.min_agreement


@dataclass(frozen=True)
class BuildOptions(GateOptions):
    engine: str | None = None
    """By default ort, or trt for a file that was prepared for it."""
    precision: Precision | None = None
    """By default int8 if there is `calib`, else fp16 for trt and fp32 for ort."""
    size: Size | None = None
    tune: bool = False
    """Time the rewrites, and without `engine` the CPU's engines, on this machine."""
    threads: int | None = None
    min_size: Size | None = None
    max_size: Size | None = None
    """Keep the model's own framing, and take every canvas up to this one."""
    max_batch: int | None = None
    prepare_only: bool = False
    """Stop at the ONNX file, to make the plan on another machine."""
    workspace: int | None = None
    """Megabytes of scratch memory that TensorRT's kernels may use."""
    timing_cache: Path | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.size and self.max_size) or (self.min_size and not self.max_size):
            raise DeployError("Give --size for one canvas, or --max-size, with --min-size if you like, for a range.")
        if self.max_batch is not None and not 1 <= self.max_batch <= MAX_BATCH:
            raise DeployError(f"--max-batch is {self.max_batch}. Give a number from 1 to {MAX_BATCH}.")
