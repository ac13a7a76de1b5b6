"""What an MMDetection config says about the input: colours, normalisation and framing."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ct_deploy.networks.base import Normalisation
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Framing, Level, Size

_STEPS_WITHOUT_EFFECT = {"Collect", "DefaultFormatBundle", "ImageToTensor", "LoadAnnotations", "PackDetInputs"}
_LOADING_STEPS = {"LoadImageFromFile", "LoadImageFromNDArray"}


@dataclass(frozen=True)
class Section:
    """One `dict(...)` of a config. Its errors name the setting as the user would look for it."""

    path: str
    values: Mapping[str, Any]

    @property
    def kind(self) -> str:
        """The type's name. Configs that import their classes give whole paths, such as mmdet.models.CenterNet."""
        return re.sub(r"^(mmdet|mmcv|mmengine|torch)\.(\w+\.)*", "", self.get("type", str, ""))

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """The setting as `kind`. None counts as not set, and without a default that is an error."""
        value = self.values.get(key)
        if value is None:
            if default is ...:
                raise DeployError(f"its config lacks {self._name(key)}. Give the whole config with --config.")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.unsupported(key) from error

    def section(self, key: str, default: Any = ...) -> "Section":
        return Section(self._name(key), self.get(key, dict[str, Any], default))

    def sections(self, key: str, default: Any = ...) -> list["Section"]:
        items: list[dict[str, Any]] = self.get(key, list[dict[str, Any]], default)
        return [Section(f"{self._name(key)}[{index}]", item) for index, item in enumerate(items)]

    def require(self, **supported: Any) -> None:
        """Refuse a setting that would change the result and that we do not reproduce. Unset ones pass."""
        for key, value in supported.items():
            if (self.kind if key == "type" else self.values.get(key)) not in (value, None, ""):
                raise self.unsupported(key)

    def unsupported(self, key: str) -> DeployError:
        return DeployError(
            f"its config has {self._name(key)}={reprlib.repr(self.values.get(key))}, "
            "which ct-deploy does not reproduce. See docs/checkpoints.md for what is supported."
        )

    def _name(self, key: str) -> str:
        return f"{self.path}.{key}".lstrip(".")


def read_normalisation(config: Section) -> Normalisation:
    preprocessor = _preprocessor(config)
    mean, std = (preprocessor.get(key, list[float], [default]) for key, default in (("mean", 0), ("std", 1)))
    if len(mean) not in (1, 3):
        raise preprocessor.unsupported("mean")
    if len(std) not in (1, 3) or not all(std):
        raise preprocessor.unsupported("std")
    if preprocessor.kind == "Normalize":
        swapped = preprocessor.get("to_rgb", bool, True)
    else:
        preprocessor.require(type="DetDataPreprocessor")
        swapped = preprocessor.get("bgr_to_rgb", bool, False) or preprocessor.get("rgb_to_bgr", bool, False)
    return Normalisation(tuple((mean * 3)[:3]), tuple((std * 3)[:3]), swapped)


def read_framing(config: Section) -> Framing:
    """The test pipeline as a framing rule: an optional `Resize`, then `RandomCenterCropPad`."""
    resize: dict[str, Any] = {}
    padding: dict[str, Any] = {}
    for step in _test_steps(config):
        if step.kind in _LOADING_STEPS:
            step.require(color_type="color")
        elif step.kind == "Resize" and not resize and not padding:
            resize = _read_resize(step)
        elif step.kind == "RandomCenterCropPad" and not padding:
            padding = _read_padding(step)
        elif step.kind not in _STEPS_WITHOUT_EFFECT and not (step.kind == "Normalize" and padding):
            raise step.unsupported("type")
    if not padding:
        raise DeployError("its test pipeline has no RandomCenterCropPad, without which MMDetection cannot run it.")
    preprocessor = _preprocessor(config)
    if padding["multiple"] % (preprocessor.get("pad_size_divisor", int, 1) or 1):
        raise preprocessor.unsupported("pad_size_divisor")
    return Framing(**resize, **padding)


def read_training_size(config: Section) -> Size | None:
    """The size of the last resize or crop in training. Only a hint, so a pipeline that hides it is no error."""
    try:
        dataset = _dataset(config, "train_dataloader") or _dataset(config.section("data", {}), "train")
        steps = dataset.sections("pipeline") if dataset else []
        sizes: list[Size | None] = [
            step.get(key, Size, None) for step in steps for key in ("crop_size", "scale", "img_scale")
        ]
    except DeployError:
        return None
    return next(filter(None, reversed(sizes)), None)


def _preprocessor(config: Section) -> Section:
    """The model's own, or the one at the top, which mmengine's runner hands to it. In version 2, `Normalize`."""
    for holder in config.section("model"), config:
        if holder.values.get("data_preprocessor") is not None:
            return holder.section("data_preprocessor")
    normalising = [step for step in _test_steps(config) if step.kind == "Normalize"]
    return normalising[0] if normalising else config.section("data_preprocessor")


def _test_steps(config: Section) -> list[Section]:
    """The test pipeline, with version 2's wrapper opened and its settings handed to the steps inside."""
    dataset = _dataset(config, "test_dataloader") or _dataset(config, "val_dataloader")
    dataset = dataset or _dataset(config.section("data", {}), "test")
    steps = []
    for step in dataset.sections("pipeline") if dataset else config.sections("test_pipeline", []):
        if step.kind != "MultiScaleFlipAug":
            steps.append(step)
            continue
        step.require(flip=False)
        scale = step.values.get("img_scale")
        scale = scale[0] if isinstance(scale, tuple) and len(scale) == 1 else scale
        scaling = {"scale": scale, "scale_factor": step.values.get("scale_factor")}
        inner = [one for one in step.sections("transforms") if one.kind != "RandomFlip"]
        steps += [Section(one.path, {"keep_ratio": True, **one.values, **scaling}) for one in inner]
    if not steps:
        raise DeployError("its config has no test pipeline. Give one that has with --config.")
    return steps


def _dataset(config: Section, loader: str) -> Section | None:
    """The data set that holds the pipeline, inside wrappers such as RepeatDataset and ConcatDataset."""
    holder = config.section(loader, {})
    while not holder.values.get("pipeline"):
        if holder.values.get("dataset"):
            holder = holder.section("dataset")
        elif holder.values.get("datasets"):
            holder = holder.sections("datasets")[0]
        else:
            return None
    return holder


def _read_resize(step: Section) -> dict[str, Any]:
    step.require(interpolation="bilinear", backend="cv2")
    if step.values.get("scale") is None:
        if step.values.get("scale_factor") not in (1, (1, 1)):
            raise step.unsupported("scale_factor")
        return {"resize": "none"}
    scale: int | Size = step.get("scale", Size | int)
    target = (scale, scale) if isinstance(scale, int) else scale
    if not 1 <= min(target) <= 1 << 16:
        raise step.unsupported("scale")
    return {"resize": "fit" if step.get("keep_ratio", bool, False) else "stretch", "target": target}


def _read_padding(step: Section) -> dict[str, Any]:
    mode, number = step.get("test_pad_mode", tuple[str, int], ("logical_or", 127))
    always_pad = mode == "logical_or"
    multiple = number + 1 if always_pad else number
    # (side | 31) + 1 is the next multiple of 32. The heads' stride is exact only on such a canvas.
    if (
        mode not in ("logical_or", "size_divisor")
        or multiple not in range(32, 513, 32)
        or (always_pad and multiple & number)
    ):
        raise step.unsupported("test_pad_mode")
    if always_pad and step.get("test_pad_add_pix", int, 0) != 1:
        raise step.unsupported("test_pad_add_pix")
    mean: tuple[float, ...] = step.get("mean", tuple[float, float, float])
    if not all(0 <= level <= 255 for level in mean):
        raise step.unsupported("mean")
    colour: list[Level] = [round(level) for level in (mean[::-1] if step.get("to_rgb", bool, False) else mean)]
    return {"multiple": multiple, "always_pad": always_pad, "pad_colour": tuple(colour)}
