import json
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="caps its memory as Linux does")
def test_damaged_files_raise_only_deploy_errors(made):
    done = subprocess.run([sys.executable, "-m", "tests.support.fuzz", made], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *faults, outcomes = done.stdout.splitlines()
    assert faults == []
    assert min(json.loads(outcomes)[outcome] for outcome in ("read", "refused")) > 200
