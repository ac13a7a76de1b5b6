from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.build.builder import build
from ct_deploy.build.options import DEFAULT_MAX_DROP, BuildOptions
from ct_deploy.cli.options import Device, GateImages, GateLabels, Output, SizeText, Threads, parse_size
from ct_deploy.cli.summaries import spec_rows
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.measure.agreement import DEFAULT_MIN_AGREEMENT
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.spec import Precision


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="What `export` or --prepare-only wrote.")],
    output: Output = None,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="ort (ONNX Runtime, the default), openvino or trt (TensorRT).")
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(case_sensitive=False, help="By default int8 with --calib, else fp32; trt: fp16.")
    ] = None,
    calib: Annotated[Path | None, typer.Option(metavar="SOURCE", help="A folder or video to calibrate on.")] = None,
    size: SizeText = None,
    images: GateImages = None,
    annotations: GateLabels = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help=f"The AP it may lose, with labels ({DEFAULT_MAX_DROP}).")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help=f"The agreement with FP32 it needs, without labels ({DEFAULT_MIN_AGREEMENT:g})."
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Time the candidates here, and keep the best.")] = False,
    threads: Threads = None,
    device: Device = None,
    max_size: Annotated[str | None, typer.Option(metavar="WxH", help="trt: take every canvas up to this one.")] = None,
    min_size: Annotated[str | None, typer.Option(metavar="WxH", help="trt: the smallest of that range.")] = None,
    max_batch: Annotated[int | None, typer.Option(metavar="N", help="trt: frames in one run (1).")] = None,
    workspace: Annotated[
        int | None, typer.Option(min=0, max=1 << 20, metavar="MB", help="trt: scratch memory.")
    ] = None,
    timing_cache: Annotated[Path | None, typer.Option(metavar="FILE", help="trt: kernel timings to reuse.")] = None,
    prepare_only: Annotated[bool, typer.Option("--prepare-only", help="trt: stop at the ONNX file.")] = False,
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
        tune=tune,
        threads=threads,
        device=device,
        max_size=parse_size(max_size),
        min_size=parse_size(min_size),
        max_batch=max_batch,
        workspace=workspace,
        timing_cache=timing_cache,
        prepare_only=prepare_only,
    )
    path = build(model, output, options, TerminalReporter())
    table(spec_rows(path, read_spec(path)), numbers=False)
