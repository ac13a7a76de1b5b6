"""`export`: read, trace, prove, and only then write."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ct_deploy.build.graph import apply, save
from ct_deploy.build.passes.deformable import runnable_here
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export.proof import prove
from ct_deploy.export.tracing import trace
from ct_deploy.measure.probes import probe_images
from ct_deploy.networks.base import Network
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import MODELS_FOLDER, StrPath, check_output, staged
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.sources import sample_images
from ct_deploy.runtime.spec import MAX_TOP_K, Spec

PROOF_IMAGES = 16


def export(
    checkpoint: StrPath,
    output: StrPath | None = None,
    *,
    size: Size | None = None,
    top_k: int | None = None,
    classes: StrPath | None = None,
    config: StrPath | None = None,
    images: StrPath | None = None,
    keep_res: bool = False,
    mean: tuple[float, ...] | None = None,
    std: tuple[float, ...] | None = None,
    rgb: bool | None = None,
    min_score: float | None = None,
    reporter: Reporter = SILENT,
) -> Path:
    """Write a checkpoint as a portable ONNX model, and return the file's path. The options are the command's."""
    target = Path(output) if output else MODELS_FOLDER / f"{Path(checkpoint).stem}.onnx"
    check_output(target, (".onnx",), checkpoint, classes, config, images)
    class_list, config_file = (Path(path) if path else None for path in (classes, config))
    hints = Hints(class_list, config_file, size, keep_res, mean, std, rgb, min_score)
    network, spec = load_checkpoint(Path(checkpoint), hints, reporter)
    return write_model(network, spec if top_k is None else _giving(top_k, spec), target, images, reporter)


def _giving(boxes: int, spec: Spec) -> Spec:
    """Where suppression keeps only the best, it still needs all its candidates."""
    if spec.suppression and spec.suppression.most and boxes >= 1:
        return replace(spec, top_k=max(spec.top_k, boxes), suppression=replace(spec.suppression, most=boxes))
    return replace(spec, top_k=boxes)


def write_model(network: Network, spec: Spec, target: Path, images: StrPath | None, reporter: Reporter) -> Path:
    if not 1 <= spec.top_k <= MAX_TOP_K:
        raise DeployError(
            f"A top-k of {spec.top_k} is out of range. Give --top-k from 1 to {MAX_TOP_K}, TensorRT's limit."
        )
    with staged(target) as draft, tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch:
        pictures = sample_images(Path(images), PROOF_IMAGES, Path(scratch)) if images else probe_images(Path(scratch))
        with reporter.step("Tracing the network"):
            model = trace(network, spec)
        save(apply(model.clone(), [runnable_here]), spec, draft)
        proof = prove(network, draft, pictures, reporter)
        save(model, replace(spec, proof=proof), draft)
    return target
