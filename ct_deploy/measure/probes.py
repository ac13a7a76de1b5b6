"""Made-up pictures, for checks and timings that were given none."""

from pathlib import Path

import cv2
import numpy as np

from ct_deploy.runtime.framing import Pixels, Size

_SIZES = [(320, 240), (217, 333), (448, 160), (256, 256)]


def probe_image(size: Size, seed: int = 0) -> Pixels:
    """Coloured shapes on a grainy gradient. It has no flat area, where peaks would tie."""
    random = np.random.RandomState(seed)  # unlike default_rng, the same stream in every numpy
    image = cv2.resize(random.randint(0, 256, (4, 4, 3), np.uint8), size, interpolation=cv2.INTER_CUBIC)
    for _ in range(12):
        centre, axes = (
            random.randint(0, size).tolist(),
            (random.uniform(0.03, 0.2, 2) * min(size)).astype(int).tolist(),
        )
        cv2.ellipse(image, centre, axes, 0, 0, 360, random.randint(0, 256, 3).tolist(), cv2.FILLED)
    return np.asarray(cv2.add(image, random.randint(0, 12, (size[1], size[0], 3), np.uint8)))


def probe_pixels() -> list[Pixels]:
    """A few of several shapes. Prepared files record what is found in them, so they must never change."""
    return [probe_image(size, seed) for seed, size in enumerate(_SIZES)]


def probe_images(folder: Path) -> list[Path]:
    """The same, saved in `folder`."""
    paths = [folder / f"probe-{seed}.bmp" for seed in range(len(_SIZES))]
    for path, pixels in zip(paths, probe_pixels(), strict=True):
        path.write_bytes(cv2.imencode(".bmp", pixels)[1].tobytes())
    return paths
