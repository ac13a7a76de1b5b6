from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import Device, Engine, JsonFile, Threads, is_stdout, json_records
from ct_deploy.cli.terminal import TerminalReporter, complain, say
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.detector import DEFAULT_THRESHOLD, Detector
from ct_deploy.runtime.drawing import Album, draw
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.sources import Picture, media_paths, pictures


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Images, folders or videos.")],
    engine: Engine = "auto",
    threshold: Annotated[float, typer.Option(min=0, max=1, metavar="T", help="The lowest score.")] = DEFAULT_THRESHOLD,
    nms: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="IOU", help="Drop boxes that overlap a better one by more.")
    ] = None,
    json_file: JsonFile = None,
    canvases: Annotated[Path | None, typer.Option(metavar="DIR", help="Save what the network sees.")] = None,
    drawn: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Save each picture with its boxes.")
    ] = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Find the objects in images, folders and videos."""
    paths = [path for source in sources for path in media_paths(source)]
    album, canvas_album = (Album(folder, paths) if folder else None for folder in (drawn, canvases))
    failures = 0

    def readable() -> Iterator[Picture]:
        nonlocal failures
        for path in TerminalReporter().track(paths, "Detecting", len(paths)) if len(paths) > 1 else paths:
            try:
                yield from pictures(path)
            except DeployError as error:
                complain(str(error))
                failures += 1

    with Detector(model, engine, threads, device=device) as detector, json_records(json_file, model, *paths) as write:
        for picture in readable():
            found = detector.detect(picture.pixels, threshold)
            found = found if nms is None else found.nms(nms)
            write({**picture.to_record(), "detections": found.to_records()})
            if album:
                album.add(picture, draw(picture.pixels, found), "boxes.jpg")
            if canvas_album:
                canvas_album.add(picture, detector.spec.framing.frame(picture.pixels)[0][0], "canvas.png")
            if not is_stdout(json_file):
                say(f"{picture}: {_counts(found)}")
    if failures:
        raise typer.Exit(1)


def _counts(found: Detections) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(found.names).most_common()) or "nothing"
