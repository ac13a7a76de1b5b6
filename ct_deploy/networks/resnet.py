"""The ResNet backbone, from torchvision's blocks."""

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from ct_deploy.networks.blocks import projection

STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class ResNet(nn.Module):
    """Gives the last stage's features, at stride 32, or a list of the last `levels` stages'.

    Its weights have torchvision's names. In caffe style a bottleneck strides in its first convolution, not its
    second, and the weights look the same.
    """

    def __init__(
        self,
        depth: int,
        width: int = 64,
        stem_width: int = 64,
        caffe_style: bool = False,
        ceil_pool: bool = False,
        levels: int = 0,
    ) -> None:
        super().__init__()
        self.depth, self.levels, self.widths = depth, levels, list[int]()
        self.arguments = [depth, width, stem_width, caffe_style, ceil_pool, levels]
        self.conv1 = nn.Conv2d(3, stem_width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(stem_width)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=0 if ceil_pool else 1, ceil_mode=ceil_pool)
        self.channels = stem_width
        block = BasicBlock if depth < 50 else Bottleneck
        for stage, count in enumerate(STAGES[depth]):
            strides = [2 if stage else 1] + [1] * (count - 1)
            blocks = [self._block(block, width << stage, stride, caffe_style) for stride in strides]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.widths += [self.channels] * (stage >= 4 - levels)

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        stages = [self.maxpool(self.relu(self.bn1(self.conv1(images))))]
        for stage in range(1, 5):
            stages.append(self.get_submodule(f"layer{stage}")(stages[-1]))
        return stages[-self.levels :] if self.levels else stages[-1]

    def _block(self, kind: type[BasicBlock | Bottleneck], width: int, stride: int, caffe_style: bool) -> nn.Module:
        inputs, self.channels = self.channels, width * kind.expansion
        block = kind(inputs, width, stride, projection(inputs, self.channels, stride))
        if caffe_style and kind is Bottleneck:
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
        return block
