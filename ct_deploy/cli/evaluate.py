from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import Device, Engine, JsonFile, Threads, json_records, text_stream
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.measure.agreement import DEFAULT_MIN_AGREEMENT
from ct_deploy.measure.evaluation import Evaluation, evaluate
from ct_deploy.runtime.errors import DeployError, listing


def command(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...")],
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder of images.")],
    annotations: Annotated[Path | None, typer.Option(metavar="COCO.json", help="Labels, to measure AP.")] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Another model, or COCO results, to measure agreement with.")
    ] = None,
    min_agreement: Annotated[
        float, typer.Option(min=0, max=100, metavar="PERCENT", help="With --against, exit 1 below this.")
    ] = DEFAULT_MIN_AGREEMENT,
    engine: Engine = "auto",
    json_file: JsonFile = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Measure COCO AP, or agreement with other detections."""
    if annotations is None and against is None:
        raise typer.BadParameter("give --annotations or --against")
    with json_records(json_file, *models, annotations, against) as write:
        results = evaluate(models, images, annotations, against, engine, threads, TerminalReporter(), device)
        for result in results:
            write(asdict(result))
    rows = [_row(result) for result in results]
    table([list(rows[0]), *(list(row.values()) for row in rows)], text_stream(json_file))
    if below := [
        result.model for result in results if result.agreement is not None and result.agreement < min_agreement
    ]:
        raise DeployError(
            f"The agreement of {listing(below)} with {against} is below {min_agreement:g}%. "
            "Compare their framing with `inspect`, or set --min-agreement."
        )


def _row(result: Evaluation) -> dict[str, str]:
    row = {"model": result.model, "images": str(result.images)}
    if accuracy := result.accuracy:
        row |= {"AP": f"{accuracy.ap:.2f}", "AP50": f"{accuracy.ap50:.2f}", "AP75": f"{accuracy.ap75:.2f}"}
    if result.agreement is not None:
        row |= {"agreement": f"{result.agreement:.2f}%", "same boxes": f"{result.same_boxes:.2f}%"}
    return row
