"""Plans that are built on first use, and kept."""

import hashlib
import logging
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import ct_deploy
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cuda.gpu import Gpu
from ct_deploy.runtime.engines import EngineOptions
from ct_deploy.runtime.engines.trt.engine import StalePlanError, TrtEngine
from ct_deploy.runtime.engines.trt.library import tensorrt_version
from ct_deploy.runtime.errors import DeployError, needs_extra
from ct_deploy.runtime.files import cache_folder, sha256_of

# With these alone, an export becomes FP16 and a prepared file keeps its precision, for one canvas at batch 1.
_BUILD_OPTIONS = ("--engine", "trt")

_log = logging.getLogger(__name__)


def cached_path(model: Path, gpu: Gpu) -> Path:
    facts = sha256_of(model), *_BUILD_OPTIONS, ct_deploy.__version__, tensorrt_version(), gpu.name
    return cache_folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.plan"


def open_cached(model: Path, gpu: Gpu, options: EngineOptions) -> TrtEngine:
    """A hit writes nothing, so the cache may be read-only. Of several processes that miss, one builds."""
    plan = cached_path(model, gpu)
    if not options.build:
        if not plan.exists():
            raise DeployError(
                f"{plan.parent} has no plan of {model} for this GPU, and this detector may not build one. Run "
                f"`ct-deploy build {model} --engine trt` and load the plan, or name the engine trt and allow building."
            )
        return TrtEngine(plan, gpu, options.contexts)
    if engine := _usable(plan, gpu, options):
        return engine
    with needs_extra("tensorrt"):
        from filelock import FileLock
    with ExitStack() as stack:
        try:
            plan.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(plan.with_suffix(".lock")))
        except OSError as error:
            raise DeployError(
                f"A plan must be built, and the cache {plan.parent} cannot be written ({error.strerror}). "
                "Set CT_DEPLOY_CACHE to a writable folder, or build the plan beforehand."
            ) from error
        if engine := _usable(plan, gpu, options):  # another process built it while we waited
            return engine
        _build(model, plan, options)
    return TrtEngine(plan, gpu, options.contexts)


def _usable(plan: Path, gpu: Gpu, options: EngineOptions) -> TrtEngine | None:
    """None where a new build would help. Other faults, such as a full GPU, raise."""
    try:
        read_spec(plan)
    except DeployError:
        return None
    with suppress(StalePlanError):
        return TrtEngine(plan, gpu, options.contexts)
    return None


def _build(model: Path, plan: Path, options: EngineOptions) -> None:
    """In another process, so that the service never holds onnx or the builder's gigabytes."""
    _log.warning("Building a TensorRT plan of %s in %s. This can take minutes, once.", model, plan.parent)
    start, line = time.monotonic(), ""
    command = [sys.executable, "-m", "ct_deploy", "build", str(model), "-o", str(plan.absolute()), *_BUILD_OPTIONS]
    command += ["--device", options.device or "cuda:0", "--threads", str(options.threads)]
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    ) as builder:
        for output in builder.stdout or ():
            line = output.decode(errors="replace").rstrip()
            if not line.startswith("error: "):
                _log.info("%s", line)
    if builder.returncode:
        ending = f"it ended with status {builder.returncode} (-9 is mostly a lack of memory) after {line!r}"
        raise DeployError(f"Building a plan of {model} failed: {line[7:] if line.startswith('error: ') else ending}")
    _log.warning("Built %s in %.0f s.", plan, time.monotonic() - start)
