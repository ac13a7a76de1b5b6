"""Detectors as MMDetection 2 and 3 save them. Each family has a module here, and a line in the table."""

from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from ct_deploy.checkpoints.config_text import parse_config, read_config
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.mmdetection import centernet, corners, pyramids
from ct_deploy.checkpoints.mmdetection.section import Section
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.weights import Weights, without
from ct_deploy.runtime.errors import DeployError

HINTS = ("config",)

# By a part of the head that the weights have.
_FAMILIES = {"heatmap_head": centernet, "tl_pool": corners} | {f"{name}_cls": pyramids for name in pyramids.PREFIXES}


def recognises(container: Mapping[str, Any], weights: Weights) -> bool:
    return _family(weights) is not None


def read(container: Mapping[str, Any], weights: Weights, hints: Hints) -> Reading:
    family = _family(weights)
    assert family is not None
    meta = Section("meta", container["meta"] if isinstance(container.get("meta"), Mapping) else {})
    text = next((text for key in ("cfg", "config") if isinstance(text := meta.values.get(key), str)), None)
    if not (hints.config or text or family.STOCK):
        raise DeployError("it holds no config, and its weights do not show how to decode it. Give one with --config.")
    config = Section("", read_config(hints.config) if hints.config else parse_config(text or family.STOCK))
    # Version 2's hook swaps before it saves, so these are the raw weights.
    reading: Reading = family.read(config, without(weights, "ema_"))
    names = meta.section("dataset_meta", {}).values
    return replace(
        reading,
        description=f"MMDetection {reading.description}",
        class_names=names.get("classes", meta.values.get("CLASSES", names.get("CLASSES"))),
        assumed={} if text else {"config": "the stock config: RGB, ImageNet's mean and std, no resize"},
    )


def _family(weights: Weights) -> ModuleType | None:
    parts = {key.split(".")[1] for key in weights if key.startswith("bbox_head.")}
    return next((family for part, family in _FAMILIES.items() if part in parts), None)
