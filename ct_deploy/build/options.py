"""What a user can ask of a build."""

from dataclasses import dataclass
from pathlib import Path

from ct_deploy.measure.agreement import DEFAULT_MIN_AGREEMENT
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.spec import Precision

DEFAULT_MAX_DROP = 0.5


@dataclass(frozen=True)
class BuildOptions:
    engine: str = "ort"
    precision: Precision | None = None
    """By default int8 if there is `calib`, else fp32."""
    size: Size | None = None
    calib: Path | None = None
    """An image folder or a video to calibrate on."""
    images: Path | None = None
    """Other images for the gate. Without them, it holds back some of `calib`."""
    annotations: Path | None = None
    """COCO labels of the gate's images. With them the gate measures AP, and without them agreement."""
    max_drop: float | None = None
    min_agreement: float | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.precision == "int8" and self.calib is None:
            raise DeployError("INT8 needs images to calibrate on. Add --calib FOLDER, or a video.")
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
    def chosen_precision(self) -> Precision:
        return self.precision or ("int8" if self.calib else "fp32")

    @property
    def ap_limit(self) -> float:
        return DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop

    @property
    def agreement_limit(self) -> float:
        return DEFAULT_MIN_AGREEMENT if self.min_agreement is None else self.min_agreement
