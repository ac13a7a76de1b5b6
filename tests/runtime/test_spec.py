import json
from dataclasses import replace

import pytest

from ct_deploy import DeployError
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.files import staged
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.spec import Proof, Spec, Verdict

SPEC = Spec(
    "centernet",
    ("人", '{"ct_deploy_format":9}', "\x1b[31m"),
    Framing(resize="fit", target=(383, 383), canvas=(512, 288)),
    top_k=100,
    proof=Proof(4, 400, 1e-5, 1e-7),
    verdict=Verdict("ap", 10, 40.0, 39.9, 39.5, 0.9, ("conv1",)),
)


def test_a_spec_is_found_among_other_bytes(tmp_path):
    (tmp_path / "m").write_bytes(b"\xff{" * 99 + SPEC.to_json().encode() + b"\xfe}" * 99)
    assert read_spec(tmp_path / "m") == SPEC


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(DeployError, match="Upgrade"):
        Spec.from_json(json.dumps({"ct_deploy_format": 2}), "m.onnx")


@pytest.mark.parametrize(
    "text",
    [
        SPEC.to_json()[:-9],
        replace(SPEC, top_k=0).to_json(),
        replace(SPEC, class_names=()).to_json(),
        SPEC.to_json().replace('"multiple":32', '"multiple":0'),
        SPEC.to_json().replace("[383,383]", "null"),
        '{"ct_deploy_format":"1"}',
        "[" * 100_000,
    ],
    ids=range(7),
)
def test_a_damaged_spec_is_refused(text):
    with pytest.raises(DeployError, match="damaged"):
        Spec.from_json(text, "m.onnx")


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (tmp_path / "m.onnx").write_text("old")

    def interrupted():
        with staged(tmp_path / "m.onnx") as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.onnx", "old")]
