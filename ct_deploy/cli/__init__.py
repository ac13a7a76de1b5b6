"""The `ct-deploy` command. Each subcommand is one thin file, which imports heavy packages only when it runs."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ct_deploy import __version__
from ct_deploy.cli import bench, build, compress, detect, evaluate, export, inspect, train, triton
from ct_deploy.cli.terminal import complain, log_to_terminal
from ct_deploy.runtime.errors import DeployError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS = {
    "export": export,
    "build": build,
    "detect": detect,
    "eval": evaluate,
    "bench": bench,
    "inspect": inspect,
    "train": train,
    "compress": compress,
    "triton": triton,
}
for name, module in COMMANDS.items():
    app.command(name)(module.command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """From an anchor-free detector's checkpoint to a fast model that gives the same boxes."""
    if version or context.invoked_subcommand is None:
        print(f"ct-deploy {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0 done, 1 failed, 2 wrong usage."""
    try:
        with log_to_terminal():
            return app(arguments, prog_name="ct-deploy", standalone_mode=False) or 0
    except DeployError as error:
        complain(str(error))
    except OSError as error:  # a full disk, most often
        complain(f"{error}. Check the disk's space and permissions.")
    except MemoryError:
        complain("Out of memory. Use a smaller canvas (--size), or a machine with more.")
    except typer.TyperException as error:
        complain(f"{error.format_message().rstrip('.')}. See --help.")
        return 2
    return 1


def main() -> None:
    sys.exit(run())
