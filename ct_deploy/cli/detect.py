from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import Device, Engine, JsonFile, Threads, is_stdout, json_records
from ct_deploy.cli.stopping import deferred_stop
from ct_deploy.cli.terminal import TerminalReporter, complain, say
from ct_deploy.measure.results_file import ResultIds
from ct_deploy.runtime.album import Album
from ct_deploy.runtime.detections import Detections, labels_of
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.drawing import draw
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.query import DEFAULT_THRESHOLD
from ct_deploy.runtime.sources import is_video, media_paths
from ct_deploy.runtime.video import frame_count


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Images, folders or videos.")],
    engine: Engine = "auto",
    thresholds: Annotated[
        list[str] | None,
        typer.Option("--threshold", metavar="T", help=f"The lowest score ({DEFAULT_THRESHOLD}); NAME=T for one class."),
    ] = None,
    classes: Annotated[list[str] | None, typer.Option("--class", metavar="NAME", help="Keep only these.")] = None,
    nms: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="IOU", help="Drop boxes that overlap a better one by more.")
    ] = None,
    tile: Annotated[int | None, typer.Option(metavar="PX", help="Also look at tiles, for small objects.")] = None,
    json_file: JsonFile = None,
    lines: Annotated[bool, typer.Option("--lines", help="Make --json write JSON Lines, whatever its name.")] = False,
    coco: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a COCO results file.")] = None,
    annotations: Annotated[Path | None, typer.Option(metavar="COCO.json", help="The ids for --coco.")] = None,
    drawn: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Save each image and video with its boxes.")
    ] = None,
    canvases: Annotated[Path | None, typer.Option(metavar="DIR", help="Save what the network sees.")] = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Find the objects in images, folders and videos."""
    if (lines and not json_file) or (annotations and not coco) or (coco and coco == json_file):
        raise typer.BadParameter("--lines goes with --json, --annotations with --coco, and each needs its own file")
    usual, by_name = _thresholds(thresholds or [])
    paths, failures, reporter = media_paths(sources), 0, TerminalReporter()

    def report(error: DeployError) -> None:
        nonlocal failures
        failures += 1
        complain(str(error))

    with Detector(model, engine, threads, device=device) as detector, deferred_stop() as stops, ExitStack() as stack:
        names, inputs = detector.spec.class_names, (model, annotations, *paths)
        labels_of(classes or [], names)
        results = detector.stream(paths, dict.fromkeys(names, usual) | by_name, tile=tile, on_error=report)
        stack.enter_context(closing(results))
        ids = ResultIds(paths, names, annotations) if coco else None
        write_record = stack.enter_context(json_records(json_file, *inputs, lines=lines))
        write_coco = stack.enter_context(json_records(coco, *inputs))
        album = stack.enter_context(Album(drawn, paths, "boxes")) if drawn else None
        canvas_album = Album(canvases, paths, "canvas") if canvases else None
        several = len(paths) > 1 or is_video(paths[0])
        for picture, found in reporter.track(results, "Detecting", _total(paths)) if several else results:
            found = found.only(*classes) if classes else found
            found = found if nms is None else found.nms(nms)
            write_record({**picture.to_record(), "detections": found.to_records()})
            for entry in found.to_coco(ids.of(picture), ids.categories) if ids else ():
                write_coco(entry)
            if album:
                album.add(picture, draw(picture.pixels, found))
            if canvas_album:
                canvas_album.add_still(picture, detector.spec.framing.frame(picture.pixels)[0][0], "png")
            if not (is_stdout(json_file) or is_stdout(coco)):
                say(f"{picture}: {_counts(found)}")
            if stops:
                reporter.note(f"Stopped after {picture}. The outputs hold all that came before.")
                break
    if stops or failures:
        raise typer.Exit(128 + stops[0] if stops else 1)


def _thresholds(texts: Sequence[str]) -> tuple[float, dict[str, float]]:
    """The one for all classes, and those for single ones."""
    scores = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        scores[name] = -1.0
        with suppress(ValueError):
            scores[name] = float(number)
        if not 0 <= scores[name] <= 1:
            raise typer.BadParameter(f"{text!r} is not a threshold such as 0.5 or person=0.5")
    return scores.pop("", DEFAULT_THRESHOLD), scores


def _total(paths: Sequence[Path]) -> int | None:
    """The pictures to come, where that is quickly known."""
    if len(paths) > 1:
        return None if any(map(is_video, paths)) else len(paths)
    with suppress(DeployError):
        return frame_count(paths[0])
    return None


def _counts(found: Detections) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(found.names).most_common()) or "nothing"
