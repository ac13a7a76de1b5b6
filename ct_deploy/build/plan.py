"""From a prepared ONNX file to a checked plan that carries its spec. It needs neither onnx nor ONNX Runtime."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from ct_deploy.build.compiling import compile_plan
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.probe_record import judge_on_probes
from ct_deploy.runtime.artifacts import plan_name, read_spec, sidecar_of, sidecar_text
from ct_deploy.runtime.cuda.gpu import Gpu
from ct_deploy.runtime.engines.trt.library import gpu_for, is_rtx, tensorrt_version
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Verdict


def builder_gpu(device: str | None) -> Gpu | None:
    """The GPU to build on. TensorRT-RTX alone can do without one."""
    try:
        return gpu_for(device) if not is_rtx() or device else _any_gpu()
    except DeployError as error:
        raise DeployError(f"{error} To make the plan on another machine, add --prepare-only.") from error


def write_plan(
    prepared: Path,
    draft: Path,
    target: Path,
    gpu: Gpu | None,
    judge: Callable[[Path], Verdict] | None,
    options: BuildOptions,
    reporter: Reporter,
) -> None:
    """Fill `draft`, which is about to become `target`. `judge` is the gate, if it had real pictures."""
    spec = replace(read_spec(prepared), plan=f"{tensorrt_version()} for {gpu.name if gpu else 'any RTX GPU'}")
    name = plan_name(spec)
    with gpu.current() if gpu else nullcontext():
        plan = compile_plan(prepared.read_bytes(), spec, name, options, reporter)
    draft.write_bytes(plan)
    beside = name is None or name.encode() not in plan
    try:
        if beside:
            sidecar_of(draft).write_text(sidecar_text(spec, plan))
        if gpu is None:
            reporter.note(
                "There is no GPU here, so the plan itself was not run. Check it with `eval` where there is one."
            )
        else:
            verdict = judge(draft) if judge else judge_on_probes(draft, prepared, options.device)
            if not verdict.passed:
                raise DeployError(
                    f"No plan was written: the graph passed, but on the GPU the engine has {verdict.describe()}. "
                    "Try a higher --precision, or another version of TensorRT."
                )
            reporter.note(f"On the GPU, the engine has {verdict.describe()}.")
        if beside:
            sidecar_of(draft).replace(sidecar_of(target))
            reporter.note(f"The plan has no room for its spec. Keep {sidecar_of(target)} beside it.")
    finally:
        sidecar_of(draft).unlink(missing_ok=True)


def _any_gpu() -> Gpu | None:
    try:
        return Gpu(0)
    except DeployError:
        return None
