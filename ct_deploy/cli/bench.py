from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.options import Device, Engine, JsonFile, Threads, json_records, text_stream
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.measure.timing import BenchOptions, Timing, bench, models_at_hand
from ct_deploy.runtime.framing import size_text


def command(
    models: Annotated[
        list[Path] | None, typer.Argument(metavar="[MODEL]...", help="By default, those in ./models/.")
    ] = None,
    engine: Engine = "auto",
    image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The frame. By default, a made-up 640x480.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="Frames in a call.")] = 1,
    seconds: Annotated[float, typer.Option(min=0, max=3600, metavar="S", help="How long to time each.")] = 3.0,
    json_file: JsonFile = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Time models from a frame to its boxes."""
    reporter = TerminalReporter()
    options = BenchOptions(engine, threads, str(image) if image else None, batch, seconds, device)
    paths = models or models_at_hand(engine, reporter)
    columns = []
    with json_records(json_file, *paths, image) as write:
        for path in paths:
            with reporter.step(f"Timing {path}"):
                timing = bench(path, options)
            write(asdict(timing))
            columns.append(_column(timing))
    table([[label, *(column[label] for column in columns)] for label in columns[0]], text_stream(json_file))


def _column(timing: Timing) -> dict[str, str]:
    return {
        "": Path(timing.model).name,
        "engine": f"{timing.engine} {timing.precision}",
        "threads": str(timing.threads),
        "frames": f"{timing.batch} of {size_text(timing.frame)}",
        "canvas": size_text(timing.canvas),
        "median ms": f"{timing.median_ms:.2f}",
        "  framing": f"{timing.framing_ms:.2f}",
        "  engine": f"{timing.engine_ms:.2f}",
        "  results": f"{timing.results_ms:.2f}",
        "p99 ms": f"{timing.p99_ms:.2f}",
        "calls timed": str(timing.runs),
        "frames/s": f"{timing.frames_per_second:.1f}",
        "load ms": f"{timing.load_ms:.0f}",
        "memory MB": f"{timing.memory_mb:.0f}" if timing.memory_mb else "unknown",
        "file MB": f"{timing.file_mb:.1f}",
    }
