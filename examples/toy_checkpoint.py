"""Make a checkpoint to try ct-deploy on: a CenterNet that finds discs, squares and triangles.

    python -m examples.toy_checkpoint FOLDER

It draws labelled pictures, trains on them for some seconds, and saves the result as MMDetection 3 would.
FOLDER gets toy.pth, calib/, val/ and val.json.
"""

import argparse
import json
import pprint
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ct_deploy.checkpoints.mmdetection.centernet import RENAMES
from ct_deploy.checkpoints.weights import renamed
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import Normalisation
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.networks.necks import UpsamplingNeck
from ct_deploy.networks.resnet import ResNet
from ct_deploy.runtime.framing import Pixels, Size

SHAPES = ("disc", "square", "triangle")
COLOURS = ((60, 60, 230), (60, 220, 60), (230, 110, 50))
NORMALISATION = Normalisation((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), rgb=True)
TRAINING_SIDE = 96

Object = tuple[int, int, int, int]  # label, centre x, centre y, half its side


def scene(size: Size, random: np.random.Generator) -> tuple[Pixels, list[Object]]:
    backdrop = random.integers(0, 110, (3, 3, 3), np.uint8)
    image = cv2.add(cv2.resize(backdrop, size), random.integers(0, 16, (size[1], size[0], 3), np.uint8))
    objects: list[Object] = []
    for _ in range(5):
        label, half = int(random.integers(len(SHAPES))), int(random.integers(11, 21))
        x, y = (int(random.integers(half, side - half)) for side in size)
        if any(max(abs(x - other[1]), abs(y - other[2])) < half + other[3] for other in objects):
            continue
        objects.append((label, x, y, half))
        colour = (COLOURS[label] + random.integers(-25, 25, 3)).tolist()
        corners = [(-1, -1), (1, -1), (1, 1), (-1, 1)] if label == 1 else [(0, -1), (1, 1), (-1, 1)]
        if label == 0:
            cv2.circle(image, (x, y), half, colour, cv2.FILLED)
        else:
            cv2.fillPoly(image, [np.array(corners) * half + (x, y)], colour)
    return np.asarray(image), objects


def write_scenes(folder: Path, count: int, seed: int) -> dict[str, Any]:
    """Save pictures of several sizes, and return their labels in COCO's format."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    images, labels = [], list[dict[str, Any]]()
    for number in range(1, count + 1):
        image, objects = scene([(200, 150), (150, 180), (160, 160)][number % 3], random)
        cv2.imwrite(str(folder / f"{number:03}.png"), image)
        images.append({"id": number, "file_name": f"{number:03}.png"})
        for label, x, y, half in objects:
            box = {"bbox": [x - half, y - half, 2 * half, 2 * half], "area": 4 * half**2, "iscrowd": 0}
            labels.append({"id": len(labels) + 1, "image_id": number, "category_id": label + 1, **box})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(SHAPES)]
    return {"images": images, "annotations": labels, "categories": categories}


def train(width: int, classes: int, steps: int) -> Assembly:
    """`width` is 64 in a stock ResNet-18. Classes beyond the three shapes never occur."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    backbone = ResNet(18, width, width)
    neck = UpsamplingNeck(backbone.channels, (4 * width, 2 * width, width))
    network = Assembly(backbone, neck, width, CenterNetHead(classes, width), NORMALISATION)
    _initialise(network)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.04 / width**0.5, total_steps=steps)
    for _ in range(steps):
        images, objects = zip(*(scene((TRAINING_SIDE,) * 2, random) for _ in range(12)), strict=True)
        _loss(network(network.normalise(torch.from_numpy(np.stack(images)))), objects).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return network.eval()


@torch.no_grad()
def _initialise(network: Assembly) -> None:
    """Start with blocks that pass their input on and upsampling that interpolates, or learning takes minutes."""
    ramp = torch.tensor([1.0, 3, 3, 1])
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d) and name.endswith("bn2"):
            module.weight.zero_()
        elif isinstance(module, torch.nn.ConvTranspose2d):
            module.weight.mul_(0.2).add_(torch.eye(module.in_channels)[:, :, None, None] * ramp.outer(ramp) / 20)
    network.get_parameter("heads.heatmap.2.bias").fill_(-4)


def _loss(maps: dict[str, Tensor], objects: tuple[list[Object], ...]) -> Tensor:
    heat = torch.zeros_like(maps["heatmap"])
    cells = torch.arange(heat.shape[3])
    errors = []
    for image, found in enumerate(objects):
        for label, x, y, half in found:
            distance = (cells[:, None] - y // 4) ** 2 + (cells - x // 4) ** 2
            heat[image, label] = torch.maximum(heat[image, label], torch.exp(-distance / 3))
            at_centre = {name: dense[image, :, y // 4, x // 4] for name, dense in maps.items()}
            errors.append(
                0.2 * (at_centre["size"] - half / 2).abs().sum()
                + (at_centre["offset"] - torch.tensor([x, y]) % 4 / 4).abs().sum()
            )
    logits = maps["heatmap"]
    hits = -functional.logsigmoid(logits) * (1 - logits.sigmoid()) ** 2
    misses = -functional.logsigmoid(-logits) * logits.sigmoid() ** 2 * (1 - heat) ** 4
    return (torch.where(heat == 1, hits, misses).sum() + torch.stack(errors).sum()) / len(errors)


def as_mmdetection(network: Assembly) -> dict[str, Any]:
    classes, width = network.head.classes, network.head.width
    padding = {"test_pad_mode": ["logical_or", 31], "test_pad_add_pix": 1, "mean": [0, 0, 0], "to_rgb": True}
    config = {
        "model": {
            "type": "CenterNet",
            "data_preprocessor": {"mean": NORMALISATION.mean, "std": NORMALISATION.std, "bgr_to_rgb": True},
            "backbone": {"type": "ResNet", "depth": 18, "base_channels": width},
            "neck": {"type": "CTResNetNeck", "num_deconv_filters": (4 * width, 2 * width, width), "use_dcn": False},
            "bbox_head": {"type": "CenterNetHead", "num_classes": classes, "feat_channels": width},
            "test_cfg": {"topk": 100, "local_maximum_kernel": 3},
        },
        "train_dataloader": {"dataset": {"pipeline": [{"type": "Resize", "scale": (TRAINING_SIDE,) * 2}]}},
        "test_dataloader": {
            "dataset": {"pipeline": [{"type": "LoadImageFromFile"}, {"type": "RandomCenterCropPad", **padding}]}
        },
    }
    names = (*SHAPES, *(f"unused {label}" for label in range(len(SHAPES), classes)))
    text = "".join(f"{name} = {pprint.pformat(value)}\n" for name, value in config.items())
    return {
        "meta": {"cfg": text, "dataset_meta": {"classes": names}},
        "state_dict": {renamed(key, RENAMES): value for key, value in network.state_dict().items()},
    }


def make(folder: Path, width: int = 16, classes: int = 3, steps: int = 300) -> None:
    write_scenes(folder / "calib", 48, seed=1)
    (folder / "val.json").write_text(json.dumps(write_scenes(folder / "val", 40, seed=2)))
    torch.save(as_mmdetection(train(width, classes, steps)), folder / "toy.pth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=16, help="64 gives a stock ResNet-18")
    parser.add_argument("--classes", type=int, default=3)
    arguments = parser.parse_args()
    print("Training a toy checkpoint on generated shapes. It knows no real objects.", flush=True)
    make(arguments.folder, arguments.width, arguments.classes)
