"""What a network will find once it has been saved and exported, without doing either."""

import copy
from collections.abc import Iterable
from pathlib import Path

import torch

from ct_deploy.checkpoints.native import stored_weights
from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.detections import Detections, from_outputs
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.spec import Spec


@torch.no_grad()
def detect_as_saved(network: Assembly, spec: Spec, images: Iterable[Path]) -> list[Detections]:
    """Every candidate in each image."""
    saved = copy.deepcopy(network).eval()
    saved.load_state_dict(stored_weights(network))
    found = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for image in images:
            canvas, placement = spec.framing.frame(load_image(image))
            maps = saved(saved.normalise(torch.from_numpy(canvas).to(saved.mean.device)))
            outputs = saved.decode({name: dense.cpu() for name, dense in maps.items()}, spec.top_k)
            found += from_outputs([output.numpy() for output in outputs], [placement], spec)
    return found
