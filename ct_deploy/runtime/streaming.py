"""Folders and videos, in order and in constant memory, with the engine never waiting for a picture."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeAlias, TypeVar

from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.engines import Outputs, Runner
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.query import Query
from ct_deploy.runtime.sources import Picture, is_video
from ct_deploy.runtime.video import frames

_MOST_ENGINE_THREADS = 16  # each picture in flight takes memory
_FRAMING_THREADS = 2

T = TypeVar("T")
R = TypeVar("R")
_Job: TypeAlias = Path | Picture | DeployError
_Result: TypeAlias = tuple[Picture, Detections] | DeployError


class OwnThreads:
    """Runs an engine on threads that do nothing else, so that the next canvas is waiting when one is done."""

    def __init__(self, runner: Runner, threads: int) -> None:
        self.spec, self.batch_limit = runner.spec, runner.batch_limit
        self._runner = runner
        # A call for each core, or else so few that they still share all of them.
        self.threads = threads if threads <= _MOST_ENGINE_THREADS else _MOST_ENGINE_THREADS // 2
        self.pool = ThreadPoolExecutor(self.threads, "ct-deploy engine")

    def run(self, batch: Batch) -> Outputs:
        return _submit(self.pool, self._runner.run, batch.drawn()).result()


def stream(
    query: Query, engine: OwnThreads, paths: Iterable[Path], on_error: Callable[[DeployError], object] | None
) -> Generator[tuple[Picture, Detections], None, None]:
    """A file that cannot be read goes to `on_error`. Without one, an error is raised after the last picture."""
    first, failures = None, 0
    with engine.pool, closing(_in_order(query, _jobs(paths), engine.threads + _FRAMING_THREADS)) as results:
        for result in results:
            if not isinstance(result, DeployError):
                yield result
            elif on_error:
                on_error(result)
            else:
                first, failures = first or result, failures + 1
    if first:
        raise first if failures == 1 else DeployError(f"{failures} pictures or files failed. The first: {first}")


def _jobs(paths: Iterable[Path]) -> Generator[_Job, None, None]:
    """A video is decoded here, frame after frame. Images are decoded by the workers, side by side."""
    for path in paths:
        if not is_video(path):
            yield path
            continue
        try:
            for index, (pixels, seconds, rate) in enumerate(frames(path)):
                yield Picture(path, pixels, index, seconds, rate)
        except DeployError as error:
            yield error


def _in_order(query: Query, jobs: Iterator[_Job], workers: int) -> Generator[_Result, None, None]:
    def run(job: _Job) -> _Result:
        if isinstance(job, DeployError):
            return job
        try:
            picture = Picture(job, load_image(job)) if isinstance(job, Path) else job
        except DeployError as error:
            return error
        try:
            return picture, query.find([picture.pixels])[0]
        except DeployError as error:
            return DeployError(f"{picture}: {error}")

    pending: deque[Future[_Result]] = deque()
    pool = ThreadPoolExecutor(workers, "ct-deploy")
    try:
        for job in jobs:
            pending.append(_submit(pool, run, job))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _submit(pool: ThreadPoolExecutor, work: Callable[[T], R], item: T) -> Future[R]:
    try:
        return pool.submit(work, item)
    except RuntimeError:  # pools take no work once the main thread has ended, though the caller's lives on
        done: Future[R] = Future()
        done.set_result(work(item))
        return done
