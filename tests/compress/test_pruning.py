import copy

import pytest
import torch

from ct_deploy.checkpoints import native
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.checkpoints.xingyizhou import COCO_COLOURS
from ct_deploy.compress.chains import cut, find_chains, outputs_first
from ct_deploy.compress.distilling import map_losses
from ct_deploy.compress.ranking import rank_channels
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.dla import Dla34, DlaNeck
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.hourglass import Hourglass
from ct_deploy.networks.necks import TopDownNeck, UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.networks.timm_backbone import TimmBackbone
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.spec import Spec

BODIES = {
    "resnet18": lambda: (ResNet(18, 8, 8), UpsamplingNeck(64, [16, 8, 8])),
    "resnet50 with DCN": lambda: (ResNet(50, 4, 4), UpsamplingNeck(128, [16, 8, 8], "deformable with bias")),
    "dla": lambda: (Dla34(2), DlaNeck([8, 16, 32, 64], deformable=False)),
    "hourglass": lambda: (Hourglass(4, [8] * 6, 8), torch.nn.Identity()),
    "mobilenet": lambda: (body := TimmBackbone("mobilenetv4_conv_small_050", 4), TopDownNeck(body.widths, 8)),
}


def network_of(body):
    torch.manual_seed(0)
    return Assembly(*BODIES[body](), 8, CenterNetHead(3, 8), COCO_COLOURS).eval().requires_grad_(False)


def test_the_chains_of_resnet_18():
    writers = [chain.writer for chain in find_chains(network_of("resnet18"))]
    blocks = [f"backbone.layer{stage}.{block}.conv1" for stage in (1, 2, 3, 4) for block in (0, 1)]
    assert writers == [
        *blocks,
        *(f"neck.{unit}.conv" for unit in range(6)),
        "heads.heatmap.0",
        "heads.size.0",
        "heads.offset.0",
    ]


@pytest.mark.parametrize("body", BODIES)
def test_channels_that_repeat_others_go_without_a_trace(tmp_path, body):
    network = network_of(body)
    chains = find_chains(network)
    for chain in chains:  # make each one's last channel a copy of its first
        for layer in map(network.get_submodule, [chain.writer, *chain.between]):
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                if tensor.ndim:
                    rows = outputs_first(layer, tensor) if tensor.ndim == 4 else tensor
                    rows[-1] = rows[0]
    network.load_state_dict(native.stored_weights(network))
    images, pruned = torch.randn(1, 3, 128, 128), copy.deepcopy(network)
    for chain in chains:
        count = len(outputs_first(writer := network.get_submodule(chain.writer), writer.weight))
        cut(pruned, chain, list(range(count - 1)), torch.eye(count - 1)[[*range(count - 1), 0]])
    torch.testing.assert_close(pruned(images), network(images), atol=1e-4, rtol=1e-3)
    assert sum(map(torch.numel, pruned.parameters())) < sum(map(torch.numel, network.parameters()))

    native.write(pruned, Spec("centernet", tuple("abc"), Framing(128), 10), tmp_path / "m.pth")
    torch.testing.assert_close(load_checkpoint(tmp_path / "m.pth")[0](images), network(images), atol=0.01, rtol=0.01)


def test_the_ranking_finds_what_the_other_channels_explain_and_what_nothing_reads():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(4, 6, 1, bias=False), torch.nn.Conv2d(6, 5, 3)).requires_grad_(False)
    network[0].weight[:4, :, 0, 0] = torch.eye(4)
    network[0].weight[4] = 2 * network[0].weight[0] - network[0].weight[1]
    network[0].weight[5] = network[0].weight[2]
    network[1].weight[:, 3] = 0
    images = torch.randn(4, 4, 16, 16)
    [ranking], expected = rank_channels(network, find_chains(network), lambda: network(images)), network(images)
    assert ranking.errors[3] < 1e-3 * ranking.errors[2]
    assert 3 not in ranking.order[:3]
    cut(network, ranking.chain, *ranking.refit(3))
    torch.testing.assert_close(network(images), expected, atol=0.01, rtol=0)


def test_the_distillation_losses():
    def maps(logit, size, offset):
        values = {"heatmap": [logit], "size": [size] * 2, "offset": [offset] * 2}
        return {name: torch.tensor(levels).view(1, -1, 1, 1).expand(1, -1, 2, 2) for name, levels in values.items()}

    losses = {name: float(loss) for name, loss in map_losses(maps(1.0, 9.0, 0.7), maps(0.0, 8.0, 0.5)).items()}
    kl = 0.1201145  # from a probability of 0.5 to one of sigmoid(1)
    assert losses == pytest.approx({"heatmap": 4 * kl / 0.5, "size": 1 / 10, "offset": 0.25 * 0.2}, rel=1e-4)
