"""The images of a build: some to calibrate on, and others for the gate."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ct_deploy.measure.coco import Annotations
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.sources import sample_images, spread

CALIBRATION_IMAGES = 64
GATE_IMAGES = 96
LABELLED_GATE_IMAGES = 500  # AP is far noisier than agreement
FEWEST_IMAGES = 4  # of each kind

_BLANK_RANGE = 8  # grey levels


@dataclass(frozen=True)
class Samples:
    calibration: list[Path]
    gate: list[Path]
    """None of them has the pixels of a calibration image."""


def choose_samples(
    calib: Path, held_out: Path | None, annotations: Annotations | None, scratch: Path, reporter: Reporter
) -> Samples:
    """The gate's images come from `held_out`, or else from `calib` too. With `annotations`, they are labelled ones."""
    seen: set[bytes] = set()

    def usable(paths: list[Path]) -> list[Path]:
        return _distinct(reporter.track(paths, "Reading images", len(paths)), seen)

    def gate_pool(source: Path, more: int = 0) -> list[Path]:
        if annotations is None:
            folder = scratch / "gate"
            folder.mkdir()
            return sample_images(source, GATE_IMAGES + more, folder)
        return spread(list(annotations.image_ids(source)), LABELLED_GATE_IMAGES + more)

    if held_out is None:
        pool = usable(gate_pool(calib, CALIBRATION_IMAGES))
        calibration = spread(pool, min(CALIBRATION_IMAGES, len(pool) // 2))
        gate = [path for path in pool if path not in calibration]
    else:
        calibration = usable(sample_images(calib, CALIBRATION_IMAGES, scratch))
        gate = usable(gate_pool(held_out))
    if min(len(calibration), len(gate)) < FEWEST_IMAGES:
        raise DeployError(
            f"There are {len(calibration)} images to calibrate on and {len(gate)} others to check on, not counting "
            f"blank ones and copies; each needs {FEWEST_IMAGES}. Give about 150 pictures like those the model will see."
        )
    return Samples(calibration, gate)


def _distinct(paths: Iterable[Path], seen: set[bytes]) -> list[Path]:
    """Those that are neither blank nor a copy of one in `seen`, which grows."""
    kept = []
    for path in paths:
        pixels = load_image(path)
        digest = hashlib.sha256(pixels.data).digest()
        sparse = pixels[::3, ::3]
        if digest not in seen and (sparse.max(axis=(0, 1)) - sparse.min(axis=(0, 1))).max() >= _BLANK_RANGE:
            seen.add(digest)
            kept.append(path)
    return kept
