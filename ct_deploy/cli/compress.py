from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.checkpoints.hints import Hints
from ct_deploy.cli.options import (
    Classes,
    Config,
    GateImages,
    GateLabels,
    KeepRes,
    Mean,
    MinScore,
    Rgb,
    SizeText,
    Std,
    Threads,
    TorchDevice,
    parse_numbers,
    parse_size,
)
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.compress.options import MAX_DROP, MIN_AGREEMENT, CompressOptions
from ct_deploy.runtime.errors import needs_extra
from ct_deploy.runtime.files import opened
from ct_deploy.training.history import duration


def command(
    checkpoint: Annotated[Path, typer.Argument(metavar="CKPT", help="Any that `export` reads.")],
    calib: Annotated[Path, typer.Option(metavar="SOURCE", help="Unlabelled images or a video, to learn from.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.pth")],
    speedup: Annotated[float, typer.Option(metavar="X", help="Of INT8 on this CPU.")] = CompressOptions.speedup,
    minutes: Annotated[float, typer.Option(metavar="M", help="The time to spend.")] = CompressOptions.minutes,
    size: SizeText = None,
    classes: Classes = None,
    config: Config = None,
    keep_res: KeepRes = False,
    mean: Mean = None,
    std: Std = None,
    rgb: Rgb = None,
    min_score: MinScore = None,
    images: GateImages = None,
    annotations: GateLabels = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help=f"The AP it may lose, with labels ({MAX_DROP}).")
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="PERCENT", help=f"The agreement it needs, without ({MIN_AGREEMENT:g}).")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N")] = CompressOptions.seed,
    device: TorchDevice = None,
    threads: Threads = None,
) -> None:
    """Prune and distil a checkpoint, without labels."""
    options = CompressOptions(
        calib=calib,
        images=images,
        annotations=annotations,
        max_drop=max_drop,
        min_agreement=min_agreement,
        speedup=speedup,
        minutes=minutes,
        hints=Hints(
            classes, config, parse_size(size), keep_res, parse_numbers(mean), parse_numbers(std), rgb, min_score
        ),
        seed=seed,
        device=device,
        threads=threads,
    )
    reporter = TerminalReporter()
    with opened(checkpoint, "checkpoint"), reporter.step("Loading PyTorch"), needs_extra("export"):
        from ct_deploy.compress.compressor import compress
        from ct_deploy.training.hardware import keep_freed_memory

    keep_freed_memory()
    result = compress(checkpoint, output, options, reporter)
    rows = [
        ("file", f"{output} ({output.stat().st_size / 1e6:.1f} MB)"),
        ("speed", f"{result.speedup:.2f}x the original, in INT8 on one thread"),
        ("gate", result.verdict.describe()),
        ("time", duration(result.seconds)),
    ]
    table(rows, numbers=False)
