"""Class names: from the user's file, and what is known about well-known lists."""

from collections import Counter
from pathlib import Path

from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.files import read_text

# Each run of names starts at the given COCO category id; the ids between the runs were never used.
_COCO_RUNS = {
    1: "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant",
    13: "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe",
    27: "backpack,umbrella",
    31: "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle",
    46: "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed",
    67: "dining table",
    70: "toilet",
    72: "tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator",
    84: "book,clock,vase,scissors,teddy bear,hair drier,toothbrush",
}
COCO_IDS = {name: first + step for first, run in _COCO_RUNS.items() for step, name in enumerate(run.split(","))}
VOC_NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


def read_class_names(path: Path, count: int) -> tuple[str, ...]:
    """One name a line, in the order of the network's outputs."""
    names = tuple(line.strip() for line in read_text(path, "class list", 4).splitlines() if line.strip())
    if len(names) != count:
        raise DeployError(f"{path} names {len(names)} classes, but the network has {count}. Put one name on each line.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise DeployError(f"{path} names {listing(repeated)} more than once. Give each class its own name.")
    return names


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(f"class_{label}" for label in range(count))


def category_ids(names: tuple[str, ...]) -> tuple[int, ...] | None:
    return tuple(COCO_IDS.values()) if names == tuple(COCO_IDS) else None
