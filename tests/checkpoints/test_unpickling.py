import sys
import types
import warnings

import numpy as np
import pytest
import torch

from ct_deploy import DeployError
from ct_deploy.checkpoints.config_text import Code, parse_config
from ct_deploy.checkpoints.unpickling import Inert, read_container

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@FORMATS
def test_foreign_classes_are_neither_imported_nor_called(tmp_path, monkeypatch, zipped):
    (tmp_path / "trainer.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("trainer")
    module.HistoryBuffer = type("HistoryBuffer", (dict,), {"__module__": "trainer"})
    history = module.HistoryBuffer(loss=np.arange(3.0))
    history.method = Calls(getattr, module.HistoryBuffer, "keys")
    marker = tmp_path / "marker"
    saved = {"log": history, "file": Calls(np.save, str(marker), 1), "weight": torch.ones(2)}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "trainer", module)
        torch.save(saved, tmp_path / "c.pth", _use_new_zipfile_serialization=zipped)
    loaded = read_container(tmp_path / "c.pth")
    assert isinstance(loaded["log"], Inert)
    assert loaded["weight"].tolist() == [1, 1]
    assert "trainer" not in sys.modules
    assert not list(tmp_path.glob("marker*"))


@FORMATS
def test_a_pickle_that_tries_to_run_code_is_named(tmp_path, zipped):
    payload = Calls(exec, f"open({str(tmp_path / 'marker')!r}, 'w')")
    torch.save({"meta": payload}, tmp_path / "c.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(DeployError, match="tries to run code"):
        read_container(tmp_path / "c.pth")
    assert not (tmp_path / "marker").exists()


def test_torchscript_is_never_loaded(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(tmp_path / "c.pt")
    with pytest.raises(DeployError, match="TorchScript"):
        read_container(tmp_path / "c.pt")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "not a PyTorch checkpoint"),
    ],
)
def test_what_is_not_a_whole_checkpoint(made, tmp_path, spoil, message):
    (tmp_path / "c.pth").write_bytes(spoil((made / "toy.pth").read_bytes()))
    with pytest.raises(DeployError, match=message):
        read_container(tmp_path / "c.pth")


def test_a_config_is_parsed_and_never_run(tmp_path):
    writes = f"open({str(tmp_path / 'marker')!r}, 'w')"
    text = f"a = dict(b=[1, -2.5], c={{'d': None}})\r\nids = range(8)\nw = {writes}\np = 'C:\\data'"
    assert parse_config(text) == {
        "a": {"b": (1, -2.5), "c": {"d": None}},
        "ids": Code(2),
        "w": Code(3),
        "p": "C:\\data",
    }
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "text", ["a = (", "a = " + "[" * 5000, "a = {{}: 1}", "a = 1\0", "#" * 3_000_000], ids=range(5)
)
def test_a_bad_config_is_refused(text):
    with pytest.raises(DeployError, match="its config"):
        parse_config(text)
