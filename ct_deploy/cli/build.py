from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.build.options import DEFAULT_MAX_DROP, BuildOptions
from ct_deploy.cli.options import Output, SizeText, Threads, parse_size
from ct_deploy.cli.summaries import spec_rows
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.measure.agreement import DEFAULT_MIN_AGREEMENT
from ct_deploy.runtime.errors import needs_extra
from ct_deploy.runtime.spec import Precision, read_spec


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="What `export` wrote.")],
    output: Output = None,
    engine: Annotated[str, typer.Option(metavar="NAME", help="ort is ONNX Runtime on the CPU.")] = "ort",
    precision: Annotated[
        Precision | None, typer.Option(case_sensitive=False, help="By default int8 with --calib, else fp32.")
    ] = None,
    calib: Annotated[Path | None, typer.Option(metavar="SOURCE", help="A folder or video to calibrate on.")] = None,
    size: SizeText = None,
    images: Annotated[
        Path | None, typer.Option(metavar="SOURCE", help="Images for the gate. By default, some of --calib.")
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(metavar="COCO.json", help="Labels of the gate's images, to judge by AP.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help=f"The AP it may lose, with labels ({DEFAULT_MAX_DROP}).")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help=f"The agreement with FP32 it needs, without labels ({DEFAULT_MIN_AGREEMENT:g})."
        ),
    ] = None,
    threads: Threads = None,
) -> None:
    """Tune an exported model for an engine, and check it."""
    options = BuildOptions(
        engine=engine,
        precision=precision,
        size=parse_size(size),
        calib=calib,
        images=images,
        annotations=annotations,
        max_drop=max_drop,
        min_agreement=min_agreement,
        threads=threads,
    )
    with needs_extra("build"):
        from ct_deploy.build.builder import build

    path = build(model, output, options, TerminalReporter())
    table(spec_rows(path, read_spec(path)), numbers=False)
