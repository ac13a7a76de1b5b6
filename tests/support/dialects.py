"""Small checkpoints in the layouts of other frameworks, written out by hand and sharing no code with the product."""

import cv2
import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.ops import DeformConv2d


class Dcn(DeformConv2d):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, 3, padding=1)
        self.conv_offset_mask = nn.Conv2d(inputs, 27, 3, padding=1)

    def forward(self, x):
        first, second, mask = self.conv_offset_mask(x).chunk(3, dim=1)
        return super().forward(x, torch.cat([first, second], dim=1), mask.sigmoid())


def upsampling(inputs, deformable):
    layers = []
    for width in 32, 24, 16:
        if deformable:
            layers += [Dcn(inputs, width), nn.BatchNorm2d(width), nn.ReLU()]
        layers += [nn.ConvTranspose2d(width if deformable else inputs, width, 4, 2, 1, bias=False)]
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers)


def settled(network):
    """With batch norm statistics that keep a random network's activations in range."""
    for module in network.modules():
        module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.randn(2, 3, 64, 64) * 1.5)
    return network.eval()


class Xingyizhou(nn.Module):
    def __init__(self, depth, deformable, heads, width):
        super().__init__()
        resnet = torchvision.models.get_model(f"resnet{depth}", zero_init_residual=True)
        for name, part in list(resnet.named_children())[:-2]:
            self.add_module(name, part)
        self.deconv_layers, self.names = upsampling(resnet.fc.in_features, deformable), list(heads)
        for name, count in heads.items():
            hidden = [nn.Conv2d(16, width, 3, padding=1), nn.ReLU()] if width else []
            last = nn.Conv2d(width or 16, count, 1)
            nn.init.constant_(last.bias, 9 if name == "wh" else 0)
            self.add_module(name, nn.Sequential(*hidden, last) if width else last)

    def forward(self, x):
        for part in list(self.children())[: -len(self.names)]:
            x = part(x)
        return [{name: getattr(self, name)(x) for name in self.names}]

    @torch.no_grad()
    def detect(self, image, side):
        (h, w), k = image.shape[:2], side / max(image.shape[:2])
        shift = np.array([side - k * w, side - k * h]) / 2
        canvas = cv2.warpAffine(image, np.column_stack([k * np.eye(2), shift]), (side, side)) / 255
        canvas = (canvas - (0.40789654, 0.44719302, 0.47026115)) / (0.28863828, 0.27408164, 0.27809835)
        maps = {name: dense[0] for name, dense in self(torch.tensor(canvas).float().permute(2, 0, 1)[None])[0].items()}
        heat = maps["hm"]
        scores, places = (heat.sigmoid() * (nn.functional.max_pool2d(heat, 3, 1, 1) == heat)).flatten().topk(100)
        boxes, labels = [], []
        for label, row, column in zip(*np.unravel_index(places.numpy(), heat.shape), strict=True):
            centre = np.add((column, row), maps["reg"][:, row, column].numpy() if "reg" in maps else 0.5)
            sizes = maps["wh"][:, row, column].reshape(-1, 2).numpy()
            reach = sizes[label % len(sizes)] / 2
            boxes.append(((4 * np.array([centre - reach, centre + reach]) - shift) / k).ravel())
            labels.append(label)
        return {"boxes": boxes, "scores": scores.tolist(), "labels": labels}


class Bubbliiiing(nn.Module):
    def __init__(self, classes):
        super().__init__()
        resnet = torchvision.models.resnet50(zero_init_residual=True)
        resnet.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
        for block in resnet.layer2[0], resnet.layer3[0], resnet.layer4[0]:
            block.conv1.stride, block.conv2.stride = (2, 2), (1, 1)
            nn.init.ones_(block.bn3.weight)
        self.backbone = nn.Sequential(*list(resnet.children())[:-2])
        self.decoder = nn.ModuleDict({"deconv_layers": upsampling(2048, deformable=False)})
        self.head = nn.ModuleDict()
        for name, count in ("cls_head", classes), ("wh_head", 2), ("reg_head", 2):
            layers = nn.Conv2d(16, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, count, 1)
            self.head[name] = nn.Sequential(*layers)
        nn.init.constant_(self.head["wh_head"][3].bias, 9)

    def forward(self, x):
        features = self.decoder["deconv_layers"](self.backbone(x))
        return [head(features) for head in self.head.values()]
