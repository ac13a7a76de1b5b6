"""Any of timm's convolutional networks as a backbone."""

import re

import torch
from torch import Tensor, nn

from ct_deploy.runtime.errors import DeployError, first_line

_PROBE = (2, 3, 64, 96)


class TimmBackbone(nn.Module):
    """Gives the levels from `stride` to 32. `name` is an architecture, without the tag of its weights."""

    def __init__(self, name: str, stride: int) -> None:
        super().__init__()
        import timm  # takes a second, which other networks need not wait

        # timm would also take the address of a repository or a folder, and a checkpoint may be the one that asks.
        if not (re.fullmatch(r"\w+", name) and timm.is_model(name)):
            raise DeployError(f"timm has no network named {name!r}. timm.list_models() lists those that it has.")
        self.arguments = [name, stride]
        strides = [level for level in (4, 8, 16, 32) if level >= stride]
        try:
            self.body = timm.create_model(name, features_only=True, out_indices=len(strides), exportable=True)
            _drop_final_widening(self.body)
            with torch.no_grad():
                shapes = [level.shape for level in self.body.eval()(torch.zeros(_PROBE))]
        except Exception as error:  # each architecture refuses in its own way
            raise _unsuitable(name, first_line(error)) from error
        if [tuple(shape[2:]) for shape in shapes] != [(_PROBE[2] // level, _PROBE[3] // level) for level in strides]:
            raise _unsuitable(name, f"it has no maps at strides {stride} to 32")
        self.widths = [shape[1] for shape in shapes]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images)


def _drop_final_widening(body: nn.Module) -> None:
    """MobileNets end in a wide 1x1 layer for their classifier. The neck would only narrow it again."""
    blocks = getattr(body, "blocks", None)
    if isinstance(blocks, nn.Sequential) and isinstance(blocks[-1], nn.Sequential):
        layers = [layer for layer in blocks[-1].modules() if isinstance(layer, nn.Conv2d)]
        if [layer.kernel_size for layer in layers] == [(1, 1)]:
            blocks[-1] = nn.Identity()


def _unsuitable(name: str, reason: str) -> DeployError:
    return DeployError(f"{name} cannot be a backbone ({reason}). Choose a convolutional one, such as resnet34.")
