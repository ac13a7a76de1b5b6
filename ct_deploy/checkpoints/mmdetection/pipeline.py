"""What an MMDetection config says about the input: colours, normalisation and framing."""

from typing import Any

from ct_deploy.checkpoints.mmdetection.section import Section
from ct_deploy.networks.base import Normalisation
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Framing, Level, Size

_STEPS_WITHOUT_EFFECT = {"Collect", "DefaultFormatBundle", "ImageToTensor", "LoadAnnotations", "PackDetInputs"}
_LOADING_STEPS = {"LoadImageFromFile", "LoadImageFromNDArray"}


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


def read_centred_framing(config: Section, odd_multiple: int | None = None) -> Framing:
    """An optional `Resize`, then `RandomCenterCropPad`. With `odd_multiple`, its canvas is a pixel short of one."""
    if odd_multiple is None and tests_mirrored(config):
        raise _wrapper(config).unsupported("flip")
    resize: dict[str, Any] = {}
    padding: dict[str, Any] = {}
    for step in _test_steps(config):
        if step.kind in _LOADING_STEPS:
            step.require(color_type="color")
        elif step.kind == "Resize" and not resize and not padding:
            resize = _read_resize(step)
        elif step.kind == "RandomCenterCropPad" and not padding:
            padding = _read_padding(step, odd_multiple)
        elif step.kind not in _STEPS_WITHOUT_EFFECT and not (step.kind == "Normalize" and padding):
            raise step.unsupported("type")
    if not padding:
        raise DeployError("its test pipeline has no RandomCenterCropPad, without which MMDetection cannot run it.")
    _require_no_more_padding(config, padding["multiple"])
    return Framing(**resize, **padding)


def read_top_left_framing(config: Section, normalisation: Normalisation) -> Framing:
    """An optional `Resize`, then padding on the right and at the bottom: by a `Pad`, or else by the preprocessor."""
    if tests_mirrored(config):
        raise _wrapper(config).unsupported("flip")
    preprocessor, normalised = _preprocessor(config), False
    resize: dict[str, Any] = {}
    pad: Section | None = None
    colour = normalisation.mean_colour  # which is 0 once normalised
    for step in _test_steps(config):
        if step.kind in _LOADING_STEPS:
            step.require(color_type="color")
        elif step.kind == "Resize" and not (resize or pad or normalised):
            resize = _read_resize(step)
        elif step.kind == "Pad" and not pad:
            step.require(size=None, pad_to_square=False, pad_val=0, padding_mode="constant")
            pad, colour = step, colour if normalised else (0, 0, 0)
        elif step.kind == "Normalize":
            normalised = True
        elif step.kind not in _STEPS_WITHOUT_EFFECT:
            raise step.unsupported("type")
    preprocessor.require(pad_value=0)
    holder, key = (pad, "size_divisor") if pad else (preprocessor, "pad_size_divisor")
    if (multiple := holder.get(key, int, 1)) not in range(32, 513, 32):
        raise holder.unsupported(key)
    _require_no_more_padding(config, multiple)
    return Framing(multiple, pad_colour=colour, centred=False, **resize)


def tests_mirrored(config: Section) -> bool:
    return _wrapper(config).get("flip", bool, False)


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


def _require_no_more_padding(config: Section, multiple: int) -> None:
    preprocessor = _preprocessor(config)
    if multiple % (preprocessor.get("pad_size_divisor", int, 1) or 1):
        raise preprocessor.unsupported("pad_size_divisor")


def _preprocessor(config: Section) -> Section:
    """The model's own, or the one at the top, which mmengine's runner hands to it. In version 2, `Normalize`."""
    for holder in config.section("model"), config:
        if holder.values.get("data_preprocessor") is not None:
            return holder.section("data_preprocessor")
    normalising = [step for step in _test_steps(config) if step.kind == "Normalize"]
    return normalising[0] if normalising else config.section("data_preprocessor")


def _test_steps(config: Section) -> list[Section]:
    """The test pipeline, with version 2's wrapper opened and its settings handed to the steps inside."""
    steps = []
    for step in _test_pipeline(config):
        if step.kind != "MultiScaleFlipAug":
            steps.append(step)
            continue
        scale = step.values.get("img_scale")
        scale = scale[0] if isinstance(scale, tuple) and len(scale) == 1 else scale
        scaling = {"scale": scale, "scale_factor": step.values.get("scale_factor")}
        inner = [one for one in step.sections("transforms") if one.kind != "RandomFlip"]
        steps += [Section(one.path, {"keep_ratio": True, **one.values, **scaling}) for one in inner]
    if not steps:
        raise DeployError("its config has no test pipeline. Give one that has with --config.")
    return steps


def _test_pipeline(config: Section) -> list[Section]:
    dataset = _dataset(config, "test_dataloader") or _dataset(config, "val_dataloader")
    dataset = dataset or _dataset(config.section("data", {}), "test")
    return dataset.sections("pipeline") if dataset else config.sections("test_pipeline", [])


def _wrapper(config: Section) -> Section:
    return next((step for step in _test_pipeline(config) if step.kind == "MultiScaleFlipAug"), Section("", {}))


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


def _read_padding(step: Section, odd_multiple: int | None) -> dict[str, Any]:
    mode, number = step.get("test_pad_mode", tuple[str, int], ("logical_or", 127))
    always_pad = mode == "logical_or"
    multiple = number + 1 if always_pad else number
    # (side | 31) + 1 is the next multiple of 32. The heads' stride is exact only on such a canvas.
    if (
        mode not in ("logical_or", "size_divisor")
        or multiple not in range(32, 513, 32)
        or (always_pad and multiple & number)
        or (odd_multiple and (multiple != odd_multiple or not always_pad))
    ):
        raise step.unsupported("test_pad_mode")
    if always_pad and step.get("test_pad_add_pix", int, 0) != (odd_multiple is None):
        raise step.unsupported("test_pad_add_pix")
    mean: tuple[float, ...] = step.get("mean", tuple[float, float, float])
    if not all(0 <= level <= 255 for level in mean):
        raise step.unsupported("mean")
    colour: list[Level] = [round(level) for level in (mean[::-1] if step.get("to_rgb", bool, False) else mean)]
    return {"multiple": multiple, "always_pad": always_pad, "pad_colour": tuple(colour)}
