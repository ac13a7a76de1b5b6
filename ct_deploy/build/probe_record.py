"""What FP32 finds in the made-up pictures. A prepared file carries it, to check a plan without ONNX Runtime."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.probes import probe_pixels
from ct_deploy.runtime.artifacts import read_metadata
from ct_deploy.runtime.batch import batches
from ct_deploy.runtime.detections import Detections, from_outputs
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import Verdict

PROBES_KEY = "ct_deploy.probes"

_OPENING = b'{"ct_deploy_probes":'
# A GPU rounds in its own order, and the faint peaks in made-up pictures are easily moved. A broken engine is far below.
_LEEWAY = 0.75


def detect_probes(model: Path, engine: str, threads: int | None = None, device: str | None = None) -> list[Detections]:
    """On the profile's usual canvas, whatever the model's framing."""
    found = []
    with Detector(model, engine, threads, device=device) as detector:
        spec = detector.spec
        assert spec.profile is not None
        for batch in batches(probe_pixels(), spec.framing.on_canvas(spec.profile.usual), lambda _: 1):
            found += from_outputs(detector.engine.run(batch), batch.placements, replace(spec, suppression=None))
    return found


def probe_record(fp32: Sequence[Detections], prepared: Sequence[Detections]) -> str:
    rows = [
        np.column_stack([found.boxes.astype(float).round(3), found.scores, found.labels]).tolist() for found in fp32
    ]
    return json.dumps({"ct_deploy_probes": rows, "agreement": agreement(prepared, fp32, floor=0)})


def judge_on_probes(plan: Path, prepared: Path, device: str | None) -> Verdict:
    try:
        record, _ = json.JSONDecoder().raw_decode(read_metadata(prepared, _OPENING))
    except ValueError as error:
        raise DeployError(f"{prepared} is damaged, or another tool changed it. Prepare it again.") from error
    tables = [np.array(rows, np.float32).reshape(-1, 6) for rows in record["ct_deploy_probes"]]
    fp32 = [Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32), ()) for table in tables]
    value = agreement(detect_probes(plan, "trt", device=device), fp32, floor=0)
    return Verdict("agreement", len(fp32), 100.0, value, round(_LEEWAY * record["agreement"]), made_up=True)
