"""Exporting a CenterNet that is the user's own `nn.Module`."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ct_deploy.checkpoints.classes import category_ids
from ct_deploy.export.exporter import write_model
from ct_deploy.measure.probes import probe_image
from ct_deploy.networks.base import Candidates, Maps, Network, Normalisation
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import StrPath, check_output
from ct_deploy.runtime.framing import Framing, Size
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.spec import Spec

_NAMES = (("heatmap", "hm"), ("size", "wh"), ("offset", "reg"))


def export_module(
    module: nn.Module,
    output: StrPath,
    *,
    class_names: Sequence[str],
    size: Size,
    mean: Sequence[float],
    std: Sequence[float],
    rgb: bool,
    top_k: int = 100,
    images: StrPath | None = None,
    reporter: Reporter = SILENT,
) -> Path:
    """Export a module that takes normalised images (N, 3, H, W), letterboxed onto `size`. It is left as it was.

    It returns the heatmap (logits, or probabilities), the size and the offset, both in cells: in that order, or in
    a dict by those names or as hm, wh and reg.
    """
    check_output(Path(output), (".onnx",), images)
    if not isinstance(module, nn.Module):
        raise DeployError(f"A {type(module).__name__} is not a module. Give the network, with its weights loaded.")
    framing = Framing(resize="fit", target=(32, 32)).on_canvas(size)
    own = copy.deepcopy(module).cpu().float().eval().requires_grad_(False)
    network = _Own(own, CenterNetHead(len(class_names)), Normalisation.as_typed(tuple(mean), tuple(std), rgb))
    try:
        maps = network(network.normalise(torch.from_numpy(probe_image(size)[None])))
    except DeployError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise DeployError(
            f"The module fails on one batch ({first_line(error)}). Check `size`, and its arguments."
        ) from error
    stride = size[0] // maps["heatmap"].shape[-1]
    wanted = [(1, channels, size[1] / stride, size[0] / stride) for channels in (len(class_names), 2, 2)]
    if (shapes := [tuple(dense.shape) for dense in maps.values()]) != wanted:
        raise DeployError(
            f"The module's maps have the shapes {shapes}. They need {len(class_names)} channels (one for each class "
            "name), 2 and 2, at one whole stride."
        )
    network.head = CenterNetHead(len(class_names), stride=stride)
    network.gives_probabilities = bool(maps["heatmap"].min() >= 0)  # background's logits are far below 0
    names = tuple(class_names)
    spec = Spec("centernet", names, framing, top_k, category_ids(names), training_size=size, any_size=False)
    return write_model(network, spec, Path(output), images, reporter)


class _Own(Network):
    def __init__(self, module: nn.Module, head: CenterNetHead, normalisation: Normalisation) -> None:
        super().__init__(normalisation)
        self.module, self.head, self.gives_probabilities = module, head, False

    def forward(self, images: Tensor) -> Maps:
        found = self.module(images)
        if isinstance(found, list) and found and isinstance(found[-1], Mapping):  # a dict for each stack
            found = found[-1]
        if isinstance(found, Mapping):
            found = [found.get(name, found.get(short)) for name, short in _NAMES]
        if not isinstance(found, list | tuple) or len(found) != 3 or not all(isinstance(one, Tensor) for one in found):
            raise DeployError("The module must return the heatmap, the size and the offset. Wrap it in one that does.")
        heatmap, size, offset = found
        if self.gives_probabilities:
            heatmap = heatmap.clamp(1e-7, 1 - 1e-7)
            heatmap = (heatmap / (1 - heatmap)).log()
        return {"heatmap": heatmap, "size": size, "offset": offset}

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        return self.head.decode(maps, top_k)
