"""`export`: read, trace, prove, and only then write."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ct_deploy.build.graph import serialised
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export.proof import prove
from ct_deploy.export.tracing import trace
from ct_deploy.measure.probes import probe_images
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import MODELS_FOLDER, StrPath, check_output, staged
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.sources import sample_images
from ct_deploy.runtime.spec import MAX_TOP_K

PROOF_IMAGES = 16


def export(
    checkpoint: StrPath,
    output: StrPath | None = None,
    *,
    size: Size | None = None,
    top_k: int | None = None,
    classes: StrPath | None = None,
    images: StrPath | None = None,
    reporter: Reporter = SILENT,
) -> Path:
    """Write a checkpoint as a portable ONNX model, and return the file's path.

    `size` fixes the canvas, `classes` is a file of class names, and the proof runs on `images` if given.
    """
    target = Path(output) if output else MODELS_FOLDER / f"{Path(checkpoint).stem}.onnx"
    check_output(target, (".onnx",), checkpoint, classes, images)
    network, spec = load_checkpoint(Path(checkpoint), Path(classes) if classes else None, reporter)
    spec = replace(
        spec,
        top_k=spec.top_k if top_k is None else top_k,
        framing=spec.framing.on_canvas(size) if size else spec.framing,
    )
    if not 1 <= spec.top_k <= MAX_TOP_K:
        raise DeployError(
            f"A top-k of {spec.top_k} is out of range. Give --top-k from 1 to {MAX_TOP_K}, TensorRT's limit."
        )

    with staged(target) as draft, tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch:
        pictures = sample_images(Path(images), PROOF_IMAGES, Path(scratch)) if images else probe_images(Path(scratch))
        with reporter.step("Tracing the network"):
            model = trace(network, spec)
        draft.write_bytes(serialised(model, spec))
        proof = prove(network, draft, pictures, reporter)
        draft.write_bytes(serialised(model, replace(spec, proof=proof)))
    return target
