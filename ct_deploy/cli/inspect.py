import json
import platform
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from ct_deploy import __version__
from ct_deploy.cli.options import JsonFile, json_records, text_stream
from ct_deploy.cli.summaries import spec_rows
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.engines import ENGINES, engine_state


def command(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A model. Without one, this machine.")] = None,
    json_file: JsonFile = None,
) -> None:
    """Show what a model says of itself, or what can run here."""
    with json_records(json_file, file) as write:
        if file is None:
            with TerminalReporter().step("Trying the engines"):
                rows = _machine_rows()
            write(dict(rows))
        else:
            spec = read_spec(file)
            rows = spec_rows(file, spec)
            write(json.loads(spec.to_json()))
    table(rows, text_stream(json_file), numbers=False)


def _machine_rows() -> list[tuple[str, str]]:
    return [
        ("ct-deploy", __version__),
        ("Python", f"{platform.python_version()}, numpy {np.__version__}, OpenCV {cv2.__version__}"),
        ("CPUs", f"{usable_cpus()} usable, {platform.machine()}"),
        *((f"engine {name}", engine_state(name)) for name in ENGINES),
    ]
