"""The proof that an exported file gives the boxes that PyTorch gives."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ct_deploy.measure.matching import BOX_TOLERANCE, SCORE_TOLERANCE, partners
from ct_deploy.networks.base import Network
from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Proof, Spec

_ROUNDING = 1e-4  # what a different order of summing can do to a dense map
_NUDGES = 24


def prove(network: Network, model: Path, images: Sequence[Path], reporter: Reporter) -> Proof:
    """Compare all K candidates of the file with those of `network`'s dense heads, in both directions."""
    boxes, box_difference, score_difference = 0, 0.0, 0.0
    with Detector(model) as detector, torch.no_grad():
        spec = detector.spec
        for image in reporter.track(images, "Comparing with PyTorch", len(images)):
            pixels = load_image(image)
            canvas, placement = spec.framing.frame(pixels)
            maps = network(network.normalise(torch.from_numpy(canvas)))
            if not all(dense.isfinite().all() for dense in maps.values()):
                raise DeployError("No model was written: the network gives NaN or infinity. Use an earlier checkpoint.")
            expected = _decoded(network, maps, spec)
            found = _candidates(detector.engine.run(Batch([pixels], [placement])), spec)
            matches = partners(expected, found)
            missing, extra = _unexplained(expected, found, spec), _unexplained(found, expected, spec)
            for nudged in _nudged(network, maps, spec):
                if not len(missing) + len(extra):
                    break
                missing, extra = missing[partners(missing, nudged).found], extra[~partners(extra, nudged).found]
                newcomers = nudged[~partners(nudged, expected).found]
                missing, extra = missing[~_tied(missing, newcomers)], extra[~_tied(extra, newcomers)]
            if len(missing) + len(extra):
                raise DeployError(
                    f"No model was written: on {image.name}, {max(len(missing), len(extra))} of {len(expected)} boxes "
                    f"differ from PyTorch's by over {BOX_TOLERANCE} px or {SCORE_TOLERANCE} in score. "
                    "Please report this, with the versions that `ct-deploy inspect` prints."
                )
            boxes += int(matches.found.sum())
            box_difference = max(box_difference, float(matches.box_differences[matches.found].max(initial=0)))
            score_difference = max(score_difference, float(matches.score_differences[matches.found].max(initial=0)))
    if not boxes:
        raise DeployError("No model was written: the network found no box to compare. Give --images with objects.")
    return Proof(len(images), boxes, box_difference, score_difference)


def _unexplained(one: Detections, other: Detections, spec: Spec) -> Detections:
    """Those of `one` without a partner, unless they tie with the K-th candidate.

    A list is short where cells of a plateau took some of the K places, and then its own last score is that cut.
    """
    last = max([*one.scores[-1:], *other.scores[spec.top_k - 1 :], 0])
    margin = min(SCORE_TOLERANCE, one.scores.max(initial=0)) / 100
    return one[~partners(one, other).found & (one.scores > last + margin)]


def _tied(one: Detections, others: Detections) -> NDArray[np.bool_]:
    """Where a level's cut falls within a plateau, such as the padding's, any of its cells is a right answer."""
    close = np.abs(one.scores[:, None] - others.scores) <= _ROUNDING * one.scores[:, None]
    return (close & (one.labels[:, None] == others.labels)).any(axis=1)


def _nudged(network: Network, maps: dict[str, Tensor], spec: Spec) -> Iterator[Detections]:
    """PyTorch's result under rounding noise. Where two neighbours nearly tie, either is a right answer."""
    noise = torch.Generator().manual_seed(0)
    for _ in range(_NUDGES):
        shaken = {
            name: dense + (torch.rand(dense.shape, generator=noise) - 0.5) * _ROUNDING for name, dense in maps.items()
        }
        yield _decoded(network, shaken, spec)


def _decoded(network: Network, maps: dict[str, Tensor], spec: Spec) -> Detections:
    return _candidates([tensor.numpy() for tensor in network.decode(maps, spec.top_k)], spec)


def _candidates(outputs: Sequence[NDArray[np.generic]], spec: Spec) -> Detections:
    boxes, scores, labels = (output[0] for output in outputs)
    return Detections(boxes, scores, labels, spec.class_names)[scores != 0]
