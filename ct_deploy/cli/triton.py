from pathlib import Path
from typing import Annotated

import typer

from ct_deploy.cli.terminal import say
from ct_deploy.runtime.triton import write_repository


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An export, a build for ort, or a plan.")],
    repository: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The model repository.")],
    name: Annotated[str | None, typer.Option(help="What clients call it. By default, the file's name.")] = None,
) -> None:
    """Add a model to a Triton model repository."""
    say(f"Wrote {write_repository(model, repository, name)}")
