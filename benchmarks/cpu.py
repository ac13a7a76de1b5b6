"""ct-deploy beside its peers on the CPU, from a frame to its boxes, in one interleaved run.

    python -m benchmarks.cpu CKPT --calib DIR --images DIR --annotations COCO.json --work DIR
        [--size WxH] [--compressed CKPT] [--widescreen] [--chart FILE.png]

AP is measured on the very models that are timed. Empty the work folder after changing ct-deploy.
"""

import argparse
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.field import Entry, Field
from benchmarks.peers import median_times
from ct_deploy.cli.options import parse_size
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.measure.coco import Annotations, read_annotations
from ct_deploy.runtime.framing import Pixels, size_text
from ct_deploy.runtime.images import image_size, load_image
from ct_deploy.runtime.sources import spread

SQUARE, FITTED = (512, 512), (512, 288)


@dataclass
class Row:
    entry: Entry
    compares: str
    """What its ratio to the fastest peer on the heat's first canvas compares."""
    milliseconds: list[float] = field(default_factory=list)
    ap: float = 0


@dataclass
class Heat:
    """Contenders that get the same frames."""

    title: str
    rows: list[Row]
    labels: Annotations
    load: Callable[[Path], Pixels]

    def speeds(self, row: Row) -> list[float]:
        rivals = [one for one in self.rows if not one.entry.ours and one.entry.canvas == self.rows[0].entry.canvas]
        return [min(one.milliseconds[column] for one in rivals) / ms for column, ms in enumerate(row.milliseconds)]


def widescreen_rows(width: int, height: int) -> slice:
    kept = min(height, width * 9 // 16)
    return slice((height - kept) // 2, (height - kept) // 2 + kept)


def widescreen_frame(path: Path) -> Pixels:
    return (pixels := load_image(path))[widescreen_rows(pixels.shape[1], pixels.shape[0])]


def widescreen_labels(labels: Annotations, folder: Path) -> Annotations:
    """For each image's middle strip. An object of which under half is left counts as a crowd, so is ignored."""
    labels = copy.deepcopy(labels)
    strips = {image: widescreen_rows(*image_size(path)) for path, image in labels.image_ids(folder).items()}
    for label in labels.annotations:
        (x, y, width, height), strip = label.bbox, strips[label.image_id]
        top, bottom = (min(max(edge, strip.start), strip.stop) - strip.start for edge in (y, y + height))
        label.bbox, label.iscrowd = (x, top, width, bottom - top), bool(label.iscrowd) or bottom - top < height / 2
    return labels


def heats_for(arguments: argparse.Namespace) -> list[Heat]:
    def on(canvas: tuple[int, int], checkpoint: Path = arguments.checkpoint) -> Field:
        return Field(checkpoint, canvas, arguments.calib, arguments.work, TerminalReporter())

    def rows(compares: str, *entries: Entry) -> list[Row]:
        return [Row(entry, compares) for entry in entries]

    same, labels = on(arguments.size), read_annotations(arguments.annotations)
    field_rows = rows(
        "the same canvas", *same.other_peers(), same.fastest_peer(), *same.ours("fp32"), *same.ours("int8")
    )
    if arguments.compressed:
        field_rows += rows("a compressed model", *on(arguments.size, arguments.compressed).ours("int8", "compressed"))
    heats = [Heat("whole images", field_rows, labels, load_image)]
    if arguments.widescreen:
        wide_rows = rows("the same canvas", on(SQUARE).fastest_peer())
        wide_rows += rows("a fitted canvas", on(FITTED).fastest_peer(), *on(FITTED).ours("int8"))
        heats.append(Heat("16:9 frames", wide_rows, widescreen_labels(labels, arguments.images), widescreen_frame))
    return heats


def chart(heats: Sequence[Heat], threads: int, path: Path) -> None:
    figure = Figure(figsize=(5 + 3.5 * len(heats), 4.5), layout="constrained")
    for axes, heat in zip(figure.subplots(1, len(heats), squeeze=False)[0], heats, strict=True):
        for row, marker in zip(heat.rows, "osD^vP*X<>ph", strict=False):
            name = row.entry.name + f", {size_text(row.entry.canvas)}" * (heat is not heats[0])
            colour = "grey" if not row.entry.ours else "tab:green" if "compressed" in row.compares else "tab:blue"
            axes.plot(row.milliseconds[0], row.ap, marker, color=colour, label=name)
        aps = [row.ap for row in heat.rows]
        axes.set(title=heat.title, xlabel=f"ms per frame, threads: {threads}", ylabel="AP", xlim=(0, None))
        axes.set_ylim(min(aps) - 3, max(aps) + 1)
        axes.legend(fontsize="x-small", loc="lower right")
    figure.savefig(path)


def main(arguments: argparse.Namespace) -> None:
    arguments.work.mkdir(parents=True, exist_ok=True)
    heats, reporter = heats_for(arguments), TerminalReporter()
    for threads in arguments.threads:
        for heat in heats:
            frames = [heat.load(path) for path in spread(list(heat.labels.image_ids(arguments.images)), 30)]
            contenders = {str(index): row.entry.open(threads) for index, row in enumerate(heat.rows)}
            with reporter.step(f"Timing {heat.title} at {threads} threads"):
                for row, time in zip(
                    heat.rows, median_times(contenders, frames, arguments.rounds).values(), strict=True
                ):
                    row.milliseconds.append(time)
    for heat in heats:
        ids = heat.labels.image_ids(arguments.images)
        for row in reporter.track(heat.rows, "Measuring AP", len(heat.rows)):
            detect = row.entry.open(arguments.threads[-1])
            row.ap = heat.labels.score({image: detect(heat.load(path)) for path, image in ids.items()}).ap
        print(f"\nThreads: {' / '.join(map(str, arguments.threads))}")
        lines = [[heat.title, "canvas", "AP", "ms", "over the fastest peer", "comparing"]]
        for row in heat.rows:
            times, speeds = (
                " / ".join(f"{ms:.1f}" for ms in row.milliseconds),
                " / ".join(f"{x:.2f}" for x in heat.speeds(row)),
            )
            lines.append([row.entry.name, size_text(row.entry.canvas), f"{row.ap:.2f}", times, speeds, row.compares])
        table(lines)
    if arguments.chart:
        chart(heats, arguments.threads[0], arguments.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    for option in "--calib", "--images", "--annotations", "--work":
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--size", type=parse_size, default=SQUARE)
    parser.add_argument("--compressed", type=Path, help="what `compress` made of the checkpoint")
    parser.add_argument("--widescreen", action="store_true", help="also 16:9 frames, on 512x512 and on 512x288")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    main(parser.parse_args())
