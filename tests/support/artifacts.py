"""The checkpoints and models that tests share: `python -m tests.support.artifacts FOLDER`.

They are files, so that the runtime's tests can run in an environment that has no torch.
"""

import sys
from pathlib import Path

import torch

from ct_deploy.build.builder import build
from ct_deploy.build.graph import serialised
from ct_deploy.build.options import BuildOptions
from ct_deploy.export.exporter import export
from ct_deploy.export.tracing import trace
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import Normalisation
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.spec import Spec
from examples import toy_checkpoint


@torch.no_grad()
def lamp_network(classes):
    """A network whose answers are known: a lit 4x4 cell gives a 16x8 box round it.

    Blue lights the last class and, if there are several, red lights the first. The logit is -8 + level / 16.
    """
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 4, stride=4, bias=False), torch.nn.ReLU())
    raw = Normalisation((0, 0, 0), (1, 1, 1), rgb=False)
    network = Assembly(backbone, torch.nn.Identity(), 4, CenterNetHead(classes, width=4), raw)
    for parameter in network.parameters():
        parameter.zero_()
    heat = network.heads["heatmap"]
    for channel in range(3):
        backbone[0].weight[channel, channel] = 1 / 256
        heat[0].weight[channel, channel, 1, 1] = 1
    heat[2].weight[-1, 0] = 1
    heat[2].weight[0, 2] = float(classes > 1)
    heat[2].bias.fill_(-8)
    network.heads["size"][2].bias.copy_(torch.tensor([4.0, 2.0]))
    network.heads["offset"][2].bias.fill_(0.5)
    return network.eval()


def make(folder):
    toy_checkpoint.make(folder)
    toy = export(folder / "toy.pth", folder / "toy.onnx")
    build(toy, folder / "toy-int8.onnx", BuildOptions(calib=folder / "calib"))
    build(toy, folder / "toy-fixed.onnx", BuildOptions(size=(160, 128)))
    for classes in 1, 80:
        names = tuple(f"lamp {label}" for label in range(classes))
        spec = Spec("centernet", names, Framing(max_area=4096 * 4096), top_k=100)
        (folder / f"lamp{classes}.onnx").write_bytes(serialised(trace(lamp_network(classes), spec), spec))
    (folder / "complete").touch()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
