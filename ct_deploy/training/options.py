"""What a user can ask of a training run. This needs no torch, so that a wrong option is refused at once."""

from dataclasses import dataclass
from pathlib import Path

from ct_deploy.runtime.errors import DeployError

MAX_SIZE = 4096


@dataclass(frozen=True)
class TrainOptions:
    annotations: Path
    images: Path
    val_annotations: Path | None = None
    """Without them, a tenth of the images is held back."""
    val_images: Path | None = None
    """By default, `images`."""
    family: str | None = None
    """By default centernet, or that of `start`."""
    backbone: str | None = None
    """One of timm's, which gets a light neck. By default, ResNet-18."""
    pretrained: bool = True
    start: Path | None = None
    """A checkpoint to fine-tune."""
    config: Path | None = None
    """Its MMDetection config, if it has none inside."""
    size: int | None = None
    """The longer side that images are scaled to. By default `start`'s, or the usual image's, but at most 512."""
    crop: int | None = None
    stride: int | None = None
    epochs: int = 30
    batch: int = 8
    learning_rate: float = 1e-3
    seed: int = 0
    device: str | None = None
    """By default the first GPU, if there is one."""
    threads: int | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        if self.start and (self.backbone or self.stride or not self.pretrained):
            raise DeployError("--from brings its own network. Leave out --backbone, --stride and --no-pretrained.")
        if self.config and not self.start:
            raise DeployError("--config describes the checkpoint to fine-tune. Add --from CKPT, or leave it out.")
        if self.val_images and not self.val_annotations:
            raise DeployError("--val-images needs their labels. Add --val-annotations COCO.json.")
        if self.stride not in (None, 4, 8, 16, 32):
            raise DeployError(f"--stride is {self.stride}. Give 4, 8, 16 or 32.")
        for flag, side in ("--size", self.size), ("--crop", self.crop):
            if side is not None and not 64 <= side <= MAX_SIZE:
                raise DeployError(f"{flag} is {side}. Give a side from 64 to {MAX_SIZE} pixels.")
        if min(self.epochs, self.batch) < 1 or not 0 <= self.seed < 2**32 or not 0 < self.learning_rate <= 1:
            raise DeployError("Give --epochs and --batch from 1, a 32-bit --seed, and a --learning-rate from 0 to 1.")
