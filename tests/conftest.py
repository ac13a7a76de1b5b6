import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from ct_deploy import cli
from ct_deploy.runtime.engines.ort import import_onnxruntime
from tests.support.helpers import ROOT

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # PyTorch's idle threads would spin on the other worker's core
import_onnxruntime()  # before any test's own imports do, with telemetry on


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """The folder of support/artifacts.py. CT_DEPLOY_TEST_ARTIFACTS names one to keep between runs."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("CT_DEPLOY_TEST_ARTIFACTS") or shared_by_workers / "artifacts").absolute()
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            subprocess.run([sys.executable, "-m", "tests.support.artifacts", folder], check=True, cwd=ROOT)
    return folder


@pytest.fixture(scope="session")
def outside_data():
    """Trained checkpoints, conformance cases and labelled images, which are not ours to ship."""
    if not os.environ.get("CT_DEPLOY_TEST_DATA"):
        pytest.skip("CT_DEPLOY_TEST_DATA is not set")
    return Path(os.environ["CT_DEPLOY_TEST_DATA"])


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Run ct-deploy in an empty folder. A failure must be one line of explanation, last on standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capfd.readouterr()
        returned = cli.run([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert returned == status, err
        errors = [line for line in err.splitlines() if line.startswith("error: ")]
        assert bool(errors) == bool(status), err
        assert "Traceback" not in err
        return SimpleNamespace(out=out, err=err, error="\n".join(errors))

    return run
