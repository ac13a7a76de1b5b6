"""The images of a build: some to calibrate on, and others for the gate."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ct_deploy.measure.coco import Annotations
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.sources import is_video, sample_images, spread

CALIBRATION_IMAGES = 64
GATE_IMAGES = 96
LABELLED_GATE_IMAGES = 500  # AP is far noisier than agreement
FEWEST_IMAGES = 4  # of each kind

_BLANK_RANGE = 8  # grey levels


@dataclass(frozen=True)
class Samples:
    calibration: list[Path]
    gate: list[Path]
    """None of them has the pixels of a calibration image, unless they are made up."""
    made_up: bool = False


def choose_samples(
    calib: Path | None,
    held_out: Path | None,
    annotations: Annotations | None,
    scratch: Path,
    reporter: Reporter,
    most: int = CALIBRATION_IMAGES,
) -> Samples:
    """The gate's images come from `held_out`, or else from `calib` too. With `annotations`, they are labelled ones.

    Without `calib` no scales are fitted, so the gate has all the images, and some show the ranges that FP16 must hold.
    """
    seen: set[bytes] = set()

    def usable(paths: list[Path]) -> list[Path]:
        return _distinct(reporter.track(paths, "Reading images", len(paths)), seen, reporter)

    def gate_pool(more: int = 0) -> list[Path]:
        source = held_out or calib
        assert source is not None
        if annotations is None:
            folder = scratch / "gate"
            folder.mkdir()
            return usable(sample_images(source, GATE_IMAGES + more, folder))
        return usable(spread(list(annotations.image_ids(source)), LABELLED_GATE_IMAGES + more))

    if calib is None:
        if not (gate := gate_pool()):
            raise DeployError(f"Every picture in {held_out} is blank or unreadable. Give some that hold objects.")
        return Samples(spread(gate, CALIBRATION_IMAGES // 4), gate)
    if held_out is None or held_out.resolve() == calib.resolve():
        pool = gate_pool(most)
        if most <= CALIBRATION_IMAGES:  # a few calibrate as well as many, so the gate gets half
            calibration = spread(pool, min(most, len(pool) // 2))
            gate = [path for path in pool if path not in calibration]
        else:  # to learn from. A video's neighbouring frames would be known by heart, so the gate gets its end
            fifth = len(pool) // 5
            spare = pool[len(pool) - fifth :] if is_video(calib) else pool
            gate = spread(spare, min(fifth, LABELLED_GATE_IMAGES if annotations else GATE_IMAGES))
            calibration = sorted(set(pool) - set(spare if is_video(calib) else gate))
    else:
        calibration = usable(sample_images(calib, most, scratch))
        gate = gate_pool()
    if min(len(calibration), len(gate)) < FEWEST_IMAGES:
        raise DeployError(
            f"There are {len(calibration)} images to calibrate on and {len(gate)} others to check on, not counting "
            f"blank ones and copies; each needs {FEWEST_IMAGES}. Give about 150 pictures like those the model will see."
        )
    return Samples(calibration, gate)


def _distinct(paths: Iterable[Path], seen: set[bytes], reporter: Reporter) -> list[Path]:
    """Those that are readable, and neither blank nor a copy of one in `seen`, which grows."""
    kept = []
    for path in paths:
        try:
            pixels = load_image(path)
        except DeployError as error:
            reporter.note(f"Skipped: {error}")
            continue
        digest = hashlib.sha256(pixels.data).digest()
        sparse = pixels[::3, ::3]
        if digest not in seen and (sparse.max(axis=(0, 1)) - sparse.min(axis=(0, 1))).max() >= _BLANK_RANGE:
            seen.add(digest)
            kept.append(path)
    return kept
