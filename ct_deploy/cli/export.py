from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import (
    Classes,
    Config,
    KeepRes,
    Mean,
    MinScore,
    Output,
    Rgb,
    SizeText,
    Std,
    parse_numbers,
    parse_size,
)
from ct_deploy.cli.summaries import spec_rows
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.errors import needs_extra
from ct_deploy.runtime.files import opened


def command(
    checkpoint: Annotated[Path, typer.Argument(metavar="CKPT", help="The file that training saved.")],
    output: Output = None,
    size: SizeText = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Boxes per image. By default, as in its config.")
    ] = None,
    classes: Classes = None,
    images: Annotated[Path | None, typer.Option(metavar="SOURCE", help="Prove parity on these pictures.")] = None,
    config: Config = None,
    keep_res: KeepRes = False,
    mean: Mean = None,
    std: Std = None,
    rgb: Rgb = None,
    min_score: MinScore = None,
) -> None:
    """Turn a checkpoint into ONNX, proven against PyTorch."""
    canvas, reporter = parse_size(size), TerminalReporter()
    means, stds = parse_numbers(mean), parse_numbers(std)
    # Opened first, so that a mistyped name does not wait for PyTorch.
    with opened(checkpoint, "checkpoint"), reporter.step("Loading PyTorch"), needs_extra("export"):
        from ct_deploy.export.exporter import export

    path = export(
        checkpoint,
        output,
        size=canvas,
        top_k=top_k,
        classes=classes,
        config=config,
        images=images,
        keep_res=keep_res,
        mean=means,
        std=stds,
        rgb=rgb,
        min_score=min_score,
        reporter=reporter,
    )
    table(spec_rows(path, read_spec(path)), numbers=False)
