"""Options that several commands share."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, TextIO, TypeAlias

import typer

from ct_deploy.runtime.detector import MAX_THREADS
from ct_deploy.runtime.files import StrPath, check_output, staged
from ct_deploy.runtime.framing import Size

Output: TypeAlias = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write it. By default, in ./models/.")
]
SizeText: TypeAlias = Annotated[
    str | None, typer.Option("--size", metavar="WxH", help="Fix the canvas, such as 512x288, and letterbox onto it.")
]
Engine: TypeAlias = Annotated[
    str, typer.Option(metavar="NAME", help="auto (follows the file), ort (ONNX Runtime), openvino or trt.")
]
Device: TypeAlias = Annotated[
    str | None, typer.Option(metavar="cuda:N", help="The GPU. By default, the CPU for ort and cuda:0 for trt.")
]
TorchDevice: TypeAlias = Annotated[
    str | None, typer.Option("--device", metavar="cpu|cuda:N", help="By default, a GPU if there is one.")
]
Classes: TypeAlias = Annotated[Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")]
Config: TypeAlias = Annotated[Path | None, typer.Option(metavar="FILE", help="MMDetection: the config file.")]
KeepRes: TypeAlias = Annotated[bool, typer.Option("--keep-res", help="xingyizhou: pad images, and do not scale them.")]
Mean: TypeAlias = Annotated[str | None, typer.Option(metavar="A,B,C", help="In the network's channel order.")]
Std: TypeAlias = Annotated[str | None, typer.Option(metavar="A,B,C", help="For pixels from 0 to 1, or to 255.")]
Rgb: TypeAlias = Annotated[bool | None, typer.Option("--rgb/--bgr", help="The network's channel order.")]
MinScore: TypeAlias = Annotated[
    float | None, typer.Option(min=0, max=1, metavar="S", help="bubbliiiing: the lowest score.")
]
GateImages: TypeAlias = Annotated[
    Path | None, typer.Option(metavar="SOURCE", help="Images for the gate. By default, some of --calib.")
]
GateLabels: TypeAlias = Annotated[
    Path | None, typer.Option(metavar="COCO.json", help="Labels of the gate's images, to judge by AP.")
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, metavar="N", help="CPU threads. By default, all that may be used.")
]
JsonFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(
        "--json", metavar="FILE", help="Write a JSON array; to a .jsonl file, JSON Lines; - is standard output."
    ),
]


def parse_size(text: str | None) -> Size | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})(?:\s*[xX\u00d7]\s*(\d{1,6}))?", text.strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 512x288")
    return int(match[1]), int(match[2] or match[1])


def parse_numbers(text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.strip("[]() ").replace(",", " ").split())
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} is not three numbers such as 0.41,0.45,0.47") from error


def is_stdout(path: Path | None) -> bool:
    return str(path) in ("-", "/dev/stdout")


def text_stream(json_file: Path | None) -> TextIO:
    """Where text for people goes: standard output, unless JSON has it."""
    return sys.stderr if is_stdout(json_file) else sys.stdout


@contextmanager
def json_records(path: Path | None, *inputs: StrPath | None, lines: bool = False) -> Iterator[Callable[[object], None]]:
    """Yield a function that writes one record. They stream, and a file appears whole or not at all."""
    if path is None:
        yield lambda _: None
        return
    if not is_stdout(path):
        check_output(path, (".json", ".jsonl", ".ndjson"), *inputs)
    as_lines = lines or path.suffix.lower() in (".jsonl", ".ndjson")
    with ExitStack() as stack:
        stream = sys.stdout if is_stdout(path) else stack.enter_context(stack.enter_context(staged(path)).open("w"))
        count = 0

        def write(record: object) -> None:
            nonlocal count
            text = json.dumps(record)
            stream.write(f"{text}\n" if as_lines else f"{',' if count else '['}\n{text}")
            count += 1
            if is_stdout(path):
                stream.flush()  # its reader may be waiting for this frame

        yield write
        if not as_lines:
            stream.write("\n]\n" if count else "[]\n")
