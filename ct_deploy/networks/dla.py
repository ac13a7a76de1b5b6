"""DLA-34 (Deep Layer Aggregation), and the neck that merges its levels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from ct_deploy.networks.blocks import DeformableConv, conv_norm, normed, projection


class Unit(nn.Module):
    """Two residual blocks, whose results a root merges with `extra` channels from elsewhere."""

    def __init__(self, inputs: int, outputs: int, stride: int, extra: int = 0) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(stride) if stride > 1 else nn.Identity()
        shortcut = nn.Sequential(self.pool, *(projection(inputs, outputs, 1) or ()))
        self.tree1, self.tree2 = BasicBlock(inputs, outputs, stride, shortcut), BasicBlock(outputs, outputs)
        self.root = conv_norm(2 * outputs + extra, outputs, 1)

    def forward(self, features: Tensor, *extras: Tensor) -> Tensor:
        first = self.tree1(features)
        return self.root(torch.cat([self.tree2(first), first, *extras], dim=1))


class TwoUnits(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.tree1, self.tree2 = Unit(inputs, outputs, 2), Unit(outputs, outputs, 1, extra=inputs + outputs)

    def forward(self, features: Tensor) -> Tensor:
        first = self.tree1(features)
        return self.tree2(first, self.tree1.pool(features), first)


class Dla34(nn.Module):
    """Gives the levels at strides 4, 8, 16 and 32. Each is twice as wide as the last, from 4 x `width`."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.arguments = [width]
        self.widths = [width << level for level in range(2, 6)]
        self.base_layer, self.level0 = conv_norm(3, width, 7), conv_norm(width, width, 3)
        self.level1 = conv_norm(width, 2 * width, 3, stride=2)
        self.level2 = Unit(2 * width, self.widths[0], 2)
        self.level3, self.level4 = TwoUnits(*self.widths[0:2]), TwoUnits(*self.widths[1:3])
        self.level5 = Unit(self.widths[2], self.widths[3], 2, extra=self.widths[2])

    def forward(self, images: Tensor) -> list[Tensor]:
        level2 = self.level2(self.level1(self.level0(self.base_layer(images))))
        level3 = self.level3(level2)
        level4 = self.level4(level3)
        return [level2, level3, level4, self.level5(level4, self.level5.pool(level4))]


class Merge(nn.Module):
    """Brings a deeper map up by `factor` and joins it to a shallower one: summed if deformable, else stacked."""

    def __init__(self, deep: int, width: int, deformable: bool, factor: int = 2) -> None:
        super().__init__()
        self.deformable = deformable
        self.proj = normed(DeformableConv(deep, width, bias=True)) if deformable else conv_norm(deep, width, 1)
        self.up = nn.ConvTranspose2d(width, width, 2 * factor, factor, factor // 2, groups=width, bias=False)
        self.node = normed(DeformableConv(width, width, bias=True)) if deformable else conv_norm(2 * width, width, 3)

    def forward(self, deep: Tensor, shallow: Tensor) -> Tensor:
        raised = self.up(self.proj(deep))
        return self.node(raised + shallow if self.deformable else torch.cat([shallow, raised], dim=1))


class DlaNeck(nn.Module):
    """Each round merges all deeper maps into the next shallower level. The deformable neck ends with one more."""

    def __init__(self, widths: Sequence[int], deformable: bool) -> None:
        super().__init__()
        self.arguments, self.channels = [widths, deformable], widths[0]
        self.rounds = nn.ModuleList(
            nn.Sequential(*(Merge(widths[level + 1], widths[level], deformable) for _ in widths[level + 1 :]))
            for level in reversed(range(len(widths) - 1))
        )
        ending = [Merge(widths[level], widths[0], True, 1 << level) for level in (1, 2)] if deformable else []
        self.ending = nn.ModuleList(ending)

    def forward(self, levels: list[Tensor]) -> Tensor:
        *waiting, deepest = levels
        deeper, results = [deepest], []
        for merges in self.rounds:
            merged = [waiting.pop()]
            for merge, deep in zip(merges.children(), deeper, strict=True):
                merged.append(merge(deep, merged[-1]))
            deeper = merged
            results.append(merged[-1])
        features = results.pop()
        for merge in self.ending:
            features = merge(results.pop(), features)
        return features
