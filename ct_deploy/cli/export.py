from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import Classes, Config, Output, SizeText, parse_size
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
    keep_res: Annotated[
        bool, typer.Option("--keep-res", help="xingyizhou: pad images, and do not scale them.")
    ] = False,
    mean: Annotated[str | None, typer.Option(metavar="A,B,C", help="In the network's channel order.")] = None,
    std: Annotated[str | None, typer.Option(metavar="A,B,C", help="For pixels from 0 to 1, or to 255.")] = None,
    rgb: Annotated[bool | None, typer.Option("--rgb/--bgr", help="The network's channel order.")] = None,
    min_score: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="S", help="bubbliiiing: the lowest score.")
    ] = None,
) -> None:
    """Turn a checkpoint into ONNX, proven against PyTorch."""
    canvas, reporter = parse_size(size), TerminalReporter()
    means, stds = _numbers(mean), _numbers(std)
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


def _numbers(text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.strip("[]() ").replace(",", " ").split())
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} is not three numbers such as 0.41,0.45,0.47") from error
