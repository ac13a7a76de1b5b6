"""Installed as users install it, outside the checkout. These tests download packages: `make test-install`."""

import json
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

pytestmark = pytest.mark.install


def run(*command, cwd, status=0):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


@pytest.fixture
def scripts(tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    return tmp_path / "env/bin"


def test_the_base_wheel_detects_with_neither_torch_nor_onnx(made, scripts, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    run(scripts / "pip", "install", *tmp_path.glob("*.whl"), cwd=tmp_path)
    installed = {package["name"] for package in json.loads(run(scripts / "pip", "list", "--format=json", cwd=tmp_path))}
    assert not installed & {"torch", "onnx"}
    labels = "--images", made / "val", "--annotations", made / "val.json", "--json", "-"
    [result] = json.loads(run(scripts / "ct-deploy", "eval", made / "toy-int8.onnx", *labels, cwd=tmp_path))
    assert result["accuracy"]["ap50"] > 75
    assert "'.[export]'" in run(scripts / "ct-deploy", "export", made / "toy.pth", cwd=tmp_path, status=1)


def test_the_build_extra_from_a_git_url(made, scripts, tmp_path):
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips need a host
    run(scripts / "pip", "install", f"ct-deploy[build] @ {url}", cwd=tmp_path)
    run(scripts / "ct-deploy", "build", made / "toy.onnx", "--calib", made / "calib", cwd=tmp_path)
    assert "int8" in run(scripts / "ct-deploy", "bench", "--seconds", "0", cwd=tmp_path)
