import threading

import cv2
import pytest

from ct_deploy import DeployError, Detector
from ct_deploy.runtime import streaming
from tests.support.helpers import assert_same, lit, python, write_video


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("model", ["toy.onnx", "toy-fixed.onnx"])
def test_a_stream_gives_what_single_calls_give_in_order(made, tmp_path, model, threads):
    paths = sorted((made / "val").iterdir())
    frames = [cv2.resize(cv2.imread(str(path)), (200, 150)) for path in paths[:9]]
    with Detector(made / model, threads=threads) as detector:
        results = list(detector.stream([write_video(tmp_path / "v.AVI", frames), made / "val"], 0.05))
        for (_, found), expected in zip(results, detector.detect([*frames, *paths], 0.05), strict=True):
            assert_same(found, expected)
    assert [picture.frame for picture, _ in results[:10]] == [*range(9), None]
    assert [picture.path for picture, _ in results[9:]] == paths


def test_bad_files_do_not_stop_a_stream_and_are_not_passed_over(made, tmp_path):
    for name in "a.jpg", "c.mp4":
        (tmp_path / name).write_text("not a picture")
    for name in "b.png", "d.png":
        cv2.imwrite(str(tmp_path / name), lit((64, 64), (8, 8)))
    errors, seen = [], []
    with Detector(made / "lamp1.onnx") as detector:
        assert len(list(detector.stream(tmp_path, on_error=errors.append))) == len(errors) == 2
        with pytest.raises(DeployError, match=r"2 pictures.*a\.jpg"):
            seen.extend(picture.path.name for picture, _ in detector.stream(tmp_path))
    assert seen == ["b.png", "d.png"]


def test_a_stream_reads_only_a_little_ahead_and_leaves_no_thread(made, tmp_path, monkeypatch):
    read, frames, threads = [], streaming.frames, threading.active_count()
    monkeypatch.setattr(streaming, "frames", lambda path: (read.append(1) or frame for frame in frames(path)))
    with Detector(made / "lamp1.onnx", threads=2) as detector:
        for picture, _ in detector.stream(write_video(tmp_path / "v.avi", [lit((64, 64))] * 200)):
            assert 1 < len(read) - picture.frame < 7
            if picture.frame == 50:
                break
    assert threading.active_count() == threads


def test_a_stream_outlives_the_main_thread(made):
    code = """
    import sys, threading, ct_deploy
    def count():
        threading.main_thread().join()
        print(len(list(detector.stream(sys.argv[2]))))
    detector = ct_deploy.Detector(sys.argv[1])
    threading.Thread(target=count).start()
    """
    assert python(code, made / "lamp1.onnx", made / "val") == "40\n"
