import torch

from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.runtime.detections import from_outputs


@torch.no_grad()
def detect_in_pytorch(checkpoint, images, hints=None):
    """What an export is proven against, without the minute that tracing can take."""
    network, spec = load_checkpoint(checkpoint, hints)
    for image in images:
        canvas, placement = spec.framing.frame(image)
        outputs = network.decode(network(network.normalise(torch.from_numpy(canvas))), spec.top_k)
        yield from from_outputs([output.numpy() for output in outputs], [placement], spec)
