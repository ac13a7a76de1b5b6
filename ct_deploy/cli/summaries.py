"""A spec in words, as `export`, `build` and `inspect` print it."""

import math
from pathlib import Path

from ct_deploy.runtime.errors import listing
from ct_deploy.runtime.framing import Framing, size_text
from ct_deploy.runtime.spec import Spec


def spec_rows(path: Path, spec: Spec) -> list[tuple[str, str]]:
    rows = [
        ("file", f"{path} ({path.stat().st_size / 1e6:.1f} MB)"),
        ("model", f"{spec.family}, {spec.precision}, {f'tuned for {spec.engine}' if spec.engine else 'portable'}"),
        ("classes", f"{len(spec.class_names)}: {listing(spec.class_names, most=6)}"),
        ("top-k", str(spec.top_k)),
        ("framing", spec.framing.describe()),
        ("cost", _cost(spec.framing)),
        ("checkpoint", f"sha256 {spec.source_sha256}"),
    ]
    if suppression := spec.suppression:
        rows.append(("suppression", suppression.describe()))
    if spec.profile:
        rows.append(("takes", spec.profile.describe()))
        rows.append(
            (
                "plan",
                f"built by {spec.plan}" if spec.plan else f"none yet; on the device, run: ct-deploy build {path.name}",
            )
        )
    if proof := spec.proof:
        differences = f"{proof.box_difference:.1e} px and {proof.score_difference:.1e} in score"
        rows.append(("parity", f"export within {differences} of PyTorch ({proof.boxes} boxes, {proof.images} images)"))
    if verdict := spec.verdict:
        rows.append(("gate", verdict.describe()))
        if spec.precision != "fp32":
            kept = f"; kept in float: {', '.join(verdict.float_layers)}" if verdict.float_layers else ""
            rows.append((f"in {spec.precision}", f"{verdict.lowered_share:.1%} of the convolutions' arithmetic{kept}"))
    return rows


def _cost(framing: Framing) -> str:
    canvas = framing.place((1920, 1080)).canvas
    ratio = math.prod(canvas) / 512**2
    cure = "; --size 512x288 fixes a cheaper canvas" if framing.canvas is None and ratio > 2 else ""
    return f"a 1920x1080 frame runs on {size_text(canvas)}, {ratio:.2g} times the work of 512x512{cure}"
