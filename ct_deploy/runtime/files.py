"""Reading and writing files, with errors that say what to do and no half-written outputs."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ct_deploy.runtime.errors import DeployError

StrPath: TypeAlias = str | os.PathLike[str]

MODELS_FOLDER = Path("models")


@contextmanager
def opened(path: StrPath, what: str, max_megabytes: int | None = None) -> Iterator[BinaryIO]:
    """Open a user's file for reading. `what` names its role in messages."""
    if not isinstance(path, str | os.PathLike):
        raise DeployError(f"The {what} must be a path, not a {type(path).__name__}. Check the order of the arguments.")
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise DeployError(f"{path} is {kind}. Give the path of the {what} file itself.")
        file = Path(path).open("rb")  # noqa: SIM115 - errors of the caller's block are not ours to explain
    except (OSError, ValueError) as error:
        raise DeployError(f"Cannot read the {what} {path}: {_reason(error)}. Check the path.") from error
    with file:
        if status.st_size == 0:
            raise DeployError(f"The {what} {path} is empty. Copy or write it again.")
        if max_megabytes is not None and status.st_size > max_megabytes * 1e6:
            raise DeployError(f"The {what} {path} is over the limit of {max_megabytes:,} MB. Is it the right file?")
        yield file


def read_text(path: StrPath, what: str, max_megabytes: int) -> str:
    with opened(path, what, max_megabytes) as file:
        try:
            text = file.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise DeployError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise DeployError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.")
    return text


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield an empty file to write. It replaces `path` if the block succeeds, and is deleted if not."""
    if path.exists() and not path.is_file():
        raise DeployError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    draft = path.with_name(f".{os.urandom(6).hex()}.part{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(exist_ok=False)
    except OSError as error:
        raise DeployError(f"Cannot write {path}: {_reason(error)}. Choose another place.") from error
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_output(output: Path, suffixes: Collection[str], *inputs: StrPath | None) -> None:
    """Refuse to replace an input, or a file of another kind, as when an option swallows the next argument."""
    if output.is_file() and output.suffix.lower() not in suffixes:
        raise DeployError(
            f"Writing would overwrite {output}. Give a new name, or one that ends in {next(iter(suffixes))}."
        )
    for source in inputs:
        if source is not None and output.exists() and Path(source).exists() and output.samefile(source):
            raise DeployError(f"The output {output} would overwrite an input. Choose another name.")


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def cache_folder() -> Path:
    if folder := os.environ.get("CT_DEPLOY_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ct-deploy"
