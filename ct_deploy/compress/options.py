"""What a user can ask of `compress`."""

from dataclasses import dataclass, field

from ct_deploy.build.options import GateOptions
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.runtime.errors import DeployError

MAX_DROP = 1.0
MIN_AGREEMENT = 80.0


@dataclass(frozen=True)
class CompressOptions(GateOptions):
    """`calib` has unlabelled images like those that the model will see."""

    usual_max_drop = MAX_DROP
    usual_min_agreement = MIN_AGREEMENT

    speedup: float = 2.0
    """Of its INT8 build over the original's, on this machine's CPU."""
    minutes: float = 30.0
    """For the whole job."""
    hints: Hints = field(default_factory=Hints)
    seed: int = 0
    device: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.calib is None:
            raise DeployError("Distilling needs images to learn from. Add --calib FOLDER, or a video.")
        if not (1 < self.speedup <= 10 and 0 < self.minutes <= 1e5 and 0 <= self.seed < 2**32):
            raise DeployError("Give a --speedup above 1 and up to 10, --minutes above 0, and a 32-bit --seed.")
