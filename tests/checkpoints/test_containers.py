"""One set of weights, saved in all the ways that people save them."""

import pytest
import safetensors.torch
import torch

from ct_deploy import DeployError
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.networks.base import Normalisation
from ct_deploy.runtime.framing import Framing
from tests.support.dialects import Xingyizhou


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def zeroed(state):
    return {key: 0 * value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed(state, "_orig_mod.module."),
        lambda state: {"model": state, "optimizer": {"state": {0: {"step": torch.ones(1)}}}, "loss": torch.ones(1)},
        lambda state: {"state_dict": zeroed(state), "state_dict_ema": state},
        lambda state: {"model": zeroed(state), "ema": {**prefixed(state, "module."), "n_averaged": torch.ones(1)}},
        lambda state: {"meta": {}, "state_dict": state, "ema_state_dict": zeroed(state)},  # mmengine swaps them
        lambda state: {"model_state": prefixed(state, "net."), "meta": "run 3", "ema": {"decay": 0.9}},
        lambda state: {
            "model": zeroed(state),
            "ema_model_state_dict": {"backbone._orig_mod.conv1.weight": state["backbone.conv1.weight"]},
        },
        "safetensors",
        "cuda",
    ],
)
def test_containers(original, tmp_path, monkeypatch, wrap):
    state, path = original["state_dict"], tmp_path / "m.bin"
    if wrap == "safetensors":
        safetensors.torch.save_file(state, path)
    elif wrap == "cuda":
        monkeypatch.setattr("torch.serialization.location_tag", lambda _: "cuda:0")
        torch.save(state, path, _use_new_zipfile_serialization=False)
    else:
        torch.save(wrap(state), path)
    network, spec = load_checkpoint(path)
    assert network.backbone.conv1.weight.equal(state["backbone.conv1.weight"])
    assert (spec.framing, network.normalisation.rgb) == (Framing(always_pad=True), True)


@pytest.mark.parametrize(
    ("key", "message"),
    [("hps.0.weight", "pose"), ("dep.0.weight", "3D"), ("seg.0.weight", "no place for the weights seg")],
)
def test_another_task_is_named(tmp_path, key, message):
    torch.save({**Xingyizhou(18, False, {"hm": 1, "wh": 2}, 8).state_dict(), key: torch.ones(1)}, tmp_path / "m.pth")
    with pytest.raises(DeployError, match=message):
        load_checkpoint(tmp_path / "m.pth")


def test_what_is_assumed_and_how_to_change_it(tmp_path):
    torch.save(Xingyizhou(18, False, {"hm": 20, "wh": 2}, 8).state_dict(), path := tmp_path / "m.pth")
    network, spec = load_checkpoint(path)
    assert (spec.framing.canvas, spec.class_names[0], network.normalisation.mean[0]) == (
        (384, 384),
        "aeroplane",
        123.675,
    )
    network, spec = load_checkpoint(path, Hints(keep_res=True, mean=(0.5, 0.5, 0.5), std=(0.2, 0.2, 0.4), rgb=True))
    assert network.normalisation == Normalisation((127.5,) * 3, (51, 51, 102), rgb=True)
    assert spec.framing == Framing(always_pad=True)
    for hints, message in (
        (Hints(mean=(1, 2, 3)), "go together"),
        (Hints(mean=(0, 0, 0), std=(1, 1, 1)), "unclear"),
        (Hints(config=path), "--config does not apply"),
    ):
        with pytest.raises(DeployError, match=message):
            load_checkpoint(path, hints)


VERSION_2 = """
img_norm_cfg = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=False)
steps = [
    dict(type='Resize'),
    dict(type='RandomCenterCropPad', mean=[0, 0, 0], test_pad_mode=['logical_or', 31], test_pad_add_pix=1),
    dict(type='RandomFlip'),
    dict(type='Normalize', **img_norm_cfg),
    dict(type='Collect', keys=['img']),
]
data = dict(test=dict(pipeline=[dict(type='MultiScaleFlipAug', img_scale=(640, 480), flip=False, transforms=steps)]))
model = dict(type='CenterNet', backbone=dict(depth=50, dcn=1), neck=dict(), bbox_head=dict(), test_cfg=dict(topk=70))
gpu_ids = range(0, 8)
"""


@pytest.fixture
def with_config(original, tmp_path):
    def load(child):
        (tmp_path / "_base_").mkdir(exist_ok=True)
        (tmp_path / "_base_/stock.py").write_text(VERSION_2, "utf-8-sig", newline="\r\n")
        (tmp_path / "mine.py").write_text(child)
        torch.save({"meta": {"CLASSES": ("x", "y", "z")}, "state_dict": original["state_dict"]}, tmp_path / "m.pth")
        return load_checkpoint(tmp_path / "m.pth", Hints(config=tmp_path / "mine.py"))

    return load


def test_a_version_2_config_file_with_a_base(with_config):
    network, spec = with_config(
        "_base_ = ['_base_/stock.py']\n"
        "model = dict(backbone=dict(_delete_=True, depth=18), test_cfg=dict(topk={{_base_.model.backbone.depth}}))"
    )
    assert (spec.top_k, spec.class_names) == (50, ("x", "y", "z"))
    assert spec.framing == Framing(resize="fit", target=(640, 480), always_pad=True)
    assert network.normalisation == Normalisation((1, 2, 3), (4, 5, 6), rgb=False)


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("_base_ = 'mine.py'", "loop"),
        ("_base_ = 'absent.py'", "absent.py"),
        ("_base_ = 'mmdet::centernet/x.py'", "inside a package"),
        ("_base_ = '_base_/stock.py'\n_base_.model.update(test_cfg=None)", "line 2 of its config is code"),
        ("_base_ = '_base_/stock.py'\nif True:\n    data = 1", "line 2 of its config is code"),
    ],
)
def test_a_config_file_that_cannot_be_followed(with_config, child, message):
    with pytest.raises(DeployError, match=message):
        with_config(child)


def test_assignments_through_an_alias_and_in_a_chain(with_config):
    _, spec = with_config(
        "_base_ = '_base_/stock.py'\n"
        "_base_.model.backbone = dict(depth=18)\n"
        "test = _base_.model['test_cfg']\n"
        "other = test.topk = 7\n"
        "_base_.data.test.pipeline[0]['img_scale'] = (320, 320)"
    )
    assert (spec.top_k, spec.framing.target) == (7, (320, 320))
