"""Living in someone else's process."""

import os
import subprocess
import sys

import pytest

from ct_deploy.runtime.cpus import usable_cpus
from tests.support.helpers import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")

START = """
    import os, sys, time
    import numpy as np
    from ct_deploy import Detector, detect
    model, image = sys.argv[1], np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    def megabytes():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
"""


def test_detect_leaves_no_trace_and_imports_nothing_heavy(made, tmp_path):
    code = """
    import cv2, logging, signal, threading, warnings
    sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        logs = logging.root.level, list(logging.root.handlers)
        threads = cv2.getNumThreads(), threading.active_count()
        return dict(os.environ), handlers, logs, threads, list(warnings.filters), np.random.get_state()[1].sum()
    before = state()
    detect(image, model)
    list(Detector(model).stream(sys.argv[2]))
    time.sleep(0.5)
    assert state() == before
    assert not [name for name in os.scandir("/proc/self/fd") if "socket" in os.path.realpath(name)]
    assert not {"torch", "onnx", "rich", "typer"} & set(sys.modules)
    ours = {name.split(".")[1] for name in sys.modules if name.startswith("ct_deploy.")}
    assert ours == {"runtime"}, ours
    """
    # Without CI's own variables too, which would turn the telemetry off for us.
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    assert (
        python(
            START + code, made / "toy-int8.onnx", made / "val", env=environment, cwd=tmp_path, stdin=subprocess.DEVNULL
        )
        == ""
    )
    assert not list(tmp_path.iterdir())


def test_no_cpu_is_used_between_frames(made):
    code = """
    detector = Detector(model, threads=2)
    detector.detect(image)
    time.sleep(0.5)
    used = 0
    for _ in range(10):
        detector.detect(image)
        start = time.process_time()
        time.sleep(0.05)
        used += time.process_time() - start
    assert used < 0.05, used
    """
    python(START + code, made / "toy.onnx")


def test_memory_levels_off(made):
    code = """
    # Hundreds of canvases, each new: an engine that remembered every shape would grow with each.
    sizes = [(32 * rows - 1, 32 * columns - 1) for rows in range(1, 99) for columns in range(1, 98 // rows + 1)]
    def churn(sizes, cycles):
        for size in sizes:
            detector.detect(np.zeros((*size, 3), np.uint8))
        for _ in range(cycles):
            with Detector(model, threads=1) as other:
                other.detect(image)
    detector = Detector(model, threads=1)
    churn(sorted(sizes, key=np.prod)[-20:], 10)
    before = megabytes()
    churn(np.random.default_rng(0).permutation(sizes * 4), 50)
    assert megabytes() < 1.05 * before, (before, megabytes())
    """
    python(START + code, made / "toy-int8.onnx")


@pytest.mark.parametrize("ending", ["detector.close()", "pass"])
def test_a_forked_child_detects_with_threads_of_its_own_and_exits(made, ending):
    code = f"""
    import signal
    detector = Detector(model, threads=2)
    image = np.tile(image, (10, 10, 1))  # large enough to be resized, on OpenCV's threads
    expected = detector.detect(image, 0).boxes
    if (child := os.fork()) == 0:
        signal.alarm(30)
        threads = len(os.listdir("/proc/self/task"))
        assert (detector.detect(image, 0).boxes == expected).all()
        assert len(os.listdir("/proc/self/task")) > threads
        {ending}
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (detector.detect(image, 0).boxes == expected).all()
    """
    python(START + code, made / "toy.onnx")


def test_affinity_sets_the_threads(made):
    code = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert Detector(model).threads == 1
    """
    python(START + code, made / "toy.onnx")


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_sets_the_threads(tmp_path, monkeypatch, group, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name, text in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == expected
