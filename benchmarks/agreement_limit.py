"""How agreement relates to lost AP, from which the gate's default limit is chosen.

    python -m benchmarks.agreement_limit MODEL.onnx --calib DIR --images DIR --annotations COCO.json

It spoils an INT8 build in the ways that real ones go wrong, and measures each result both ways.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from ct_deploy.build import graph
from ct_deploy.build.calibration import calibrate
from ct_deploy.build.lowering import lowerable_layers
from ct_deploy.build.passes.int8_cpu import WEIGHT_LIMIT, quantise_for_cpu
from ct_deploy.build.recipes import Candidate
from ct_deploy.build.samples import CALIBRATION_IMAGES
from ct_deploy.cli.terminal import table
from ct_deploy.measure.evaluation import evaluate
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.sources import image_paths, spread

# The activations' ranges as a multiple of the measured ones, and the largest weight.
VARIANTS = {
    "default": (1.0, WEIGHT_LIMIT),
    **{f"ranges x{factor}": (factor, WEIGHT_LIMIT) for factor in (0.5, 0.6, 0.7, 0.8, 0.9, 1.5, 2, 3, 4, 6, 8)},
    **{f"weights to {limit}": (1.0, limit) for limit in (32, 24, 16, 12, 8, 6)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for option in "--calib", "--images", "--annotations":
        parser.add_argument(option, type=Path, required=True)
    arguments = parser.parse_args()

    spec = read_spec(arguments.model)
    network = graph.apply(
        graph.load(arguments.model), Candidate.usual(replace(spec, engine="ort", precision="int8")).rewrites
    )
    pictures = map(load_image, spread(image_paths(arguments.calib), CALIBRATION_IMAGES))
    measured = calibrate(network, (spec.framing.frame(picture)[0] for picture in pictures), usable_cpus())
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{name}.onnx") for name in VARIANTS]
        for path, (factor, limit) in zip(paths, VARIANTS.values(), strict=True):
            ranges = {name: replace(a, low=a.low * factor, high=a.high * factor) for name, a in measured.items()}
            spoil = partial(quantise_for_cpu, calibration=ranges, layers=lowerable_layers(network), weight_limit=limit)
            path.write_bytes(graph.serialised(graph.apply(network.clone(), [spoil]), spec))
        fp32, *results = evaluate([arguments.model, *paths], arguments.images, arguments.annotations, arguments.model)
    rows = [
        [Path(result.model).stem, f"{result.agreement:.1f}", f"{fp32.accuracy.ap - result.accuracy.ap:.2f}"]
        for result in sorted(results, key=lambda result: -(result.agreement or 0))
        if result.accuracy and fp32.accuracy
    ]
    table([["variant", "agreement %", "AP lost"], *rows])


if __name__ == "__main__":
    main()
