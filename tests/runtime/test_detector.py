import asyncio
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import ct_deploy
from ct_deploy import DeployError, Detector, detect
from tests.support.helpers import assert_same, lit

MODELS = ["toy.onnx", "toy-int8.onnx", "toy-fixed.onnx"]


@pytest.fixture(scope="module")
def pictures(made):
    return [cv2.imread(str(path)) for path in sorted((made / "val").iterdir())[:15]]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("count", [1, 3, 4, 15])
@pytest.mark.parametrize("one_size", [True, False])
def test_a_batch_gives_what_single_calls_give(made, pictures, model, count, one_size):
    images = [cv2.resize(image, (120, 100)) if one_size else image for image in pictures[:count]]
    with Detector(made / model) as detector:
        assert 1 < detector.engine.batch_limit((128, 128)) < 15
        for image, found in zip(images, detector.detect(images, threshold=0.05), strict=True):
            assert_same(found, detector.detect(image, threshold=0.05))


@pytest.mark.parametrize("model", MODELS)
def test_eight_threads_get_what_one_gets(made, pictures, model):
    with Detector(made / model) as detector, ThreadPoolExecutor(8) as pool:
        expected = [detector.detect(image, 0.05) for image in pictures]
        for index, found in enumerate(pool.map(lambda image: detector.detect(image, 0.05), pictures * 8)):
            assert_same(found, expected[index % len(pictures)])


def test_asyncio_and_pickling(made, pictures, tmp_path):
    async def all_at_once(detector):
        return await asyncio.gather(*(asyncio.to_thread(detector.detect, image, 0.05) for image in pictures))

    with Detector(shutil.copy(made / "toy.onnx", tmp_path), threads=1) as detector:
        data, expected = pickle.dumps(detector), detector.detect(pictures, 0.05)
    with pickle.loads(data) as twin:
        assert twin.threads == 1
        for found, alone in zip(asyncio.run(all_at_once(twin)), expected, strict=True):
            assert_same(pickle.loads(pickle.dumps(found)), alone)
    shutil.copy(made / "lamp1.onnx", tmp_path / "toy.onnx")
    with pytest.raises(DeployError, match="not the model that was pickled"):
        pickle.loads(data)


def test_thresholds_by_class(made):
    image = lit((64, 64), (3, 3), colour=(110, 0, 0)) + lit((64, 64), (9, 9), colour=(0, 0, 130))  # 0.25 and 0.53
    for threshold, names in [({}, ["lamp 0"]), ({"lamp 79": 0.2}, ["lamp 0", "lamp 79"]), ({"lamp 0": 0.6}, [])]:
        assert detect(image, made / "lamp80.onnx", threshold=threshold).names == names


def test_models_copied_alone_run_side_by_side(made, tmp_path, pictures):
    toy, lamp = (
        shutil.copy(made / name, tmp_path / f"{index}.bin") for index, name in enumerate(["toy.onnx", "lamp80.onnx"])
    )
    assert set(detect(pictures[0], toy).names) <= {"disc", "square", "triangle"}
    assert detect(lit((64, 64), (3, 3)), lamp).names == ["lamp 79"]
    assert_same(detect(pictures[0], toy), detect(pictures[0], made / "toy.onnx"))


def test_detect_loads_once_and_again_when_the_file_changes(made, tmp_path, monkeypatch):
    loads = []
    load = Detector.__init__
    monkeypatch.setattr(Detector, "__init__", lambda *given, **named: loads.append(1) or load(*given, **named))
    monkeypatch.setenv("CT_DEPLOY_MODEL", str(shutil.copy(made / "lamp1.onnx", tmp_path / "m.onnx")))
    image = lit((64, 64), (3, 3))
    assert [detect(image).names, detect([image])[0].names, len(loads)] == [["lamp 0"], ["lamp 0"], 1]
    shutil.copy(made / "lamp80.onnx", tmp_path / "m.onnx")
    assert detect(image).names == ["lamp 79"]
    (tmp_path / "m.onnx").unlink()
    assert [detect(image).names, len(loads)] == [["lamp 79"], 2]


def test_the_threshold_defaults_to_0_3(made):
    image = lit((64, 64), (3, 3), colour=(115, 0, 0)) + lit((64, 64), (9, 9), colour=(114, 0, 0))
    assert detect(image, made / "lamp1.onnx").scores.tolist() == pytest.approx([0.3074], abs=1e-3)
    assert len(detect(image, made / "lamp1.onnx", threshold=0.29)) == 2


def test_nothing_found_has_the_same_types(made):
    found = detect(lit((64, 64)), made / "lamp1.onnx")
    assert (found.boxes.shape, found.boxes.dtype, found.labels.dtype, found.names) == ((0, 4), np.float32, np.int32, [])
    assert detect([], made / "lamp1.onnx") == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda made: Detector(made / "absent.onnx"), "no such file"),
        (lambda made: Detector(made), "is a folder"),
        (lambda made: Detector(made / "toy.pth"), "ct-deploy export"),
        (lambda made: Detector(made / "val.json"), "no ct-deploy spec"),
        (lambda made: Detector(made / "toy.onnx", engine="tpu"), "Choose from"),
        (lambda made: Detector(made / "toy.onnx", threads=0), "threads is 0"),
        (lambda made: detect(lit((8, 8)), made / "toy.onnx", threshold=30), "from 0 to 1"),
        (lambda made: detect(lit((8, 8)), made / "toy.onnx", threshold=float("nan")), "from 0 to 1"),
        (lambda made: detect(made / "toy.onnx", lit((8, 8))), "model="),
        (lambda made: detect(lit((8, 8)), made / "toy.onnx", threshold={"disk": 0.5}), "Choose from: disc"),
        (lambda made: detect(lit((8, 8)), made / "toy.onnx", threshold={"disc": 50}), "from 0 to 1"),
        (lambda made: detect(lit((8, 8)), made / "toy.onnx", tile=True), "side in pixels"),
        (lambda made: detect(lit((8000, 8000)), made / "toy.onnx", tile=64), "larger tile"),
        (lambda made: Detector(made / "toy.onnx").stream([lit((8, 8))]), "to detect()"),
        (lambda made: Detector(None), "must be a path"),
        (lambda made: detect(lit((8, 8))), "CT_DEPLOY_MODEL"),
    ],
)
def test_mistakes_name_their_cure(made, monkeypatch, call, message):
    monkeypatch.delitem(os.environ, "CT_DEPLOY_MODEL", raising=False)
    with pytest.raises(DeployError, match=message):
        call(made)


@pytest.mark.parametrize("kept", [slice(0), slice(100_000), slice(100_000, None)], ids=["empty", "head", "tail"])
def test_a_damaged_model_is_refused(made, tmp_path, kept):
    (tmp_path / "m.onnx").write_bytes((made / "toy.onnx").read_bytes()[kept])
    with pytest.raises(DeployError, match=r"m.onnx"):
        Detector(tmp_path / "m.onnx")


def test_a_closed_detector_says_so(made):
    with Detector(made / "lamp1.onnx") as detector:
        pass
    detector.close()
    with pytest.raises(DeployError, match="closed"):
        detector.detect(lit((8, 8)))


def test_the_public_names():
    assert ct_deploy.__all__ == ["DeployError", "Detections", "Detector", "Picture", "TritonModel", "detect", "draw"]
