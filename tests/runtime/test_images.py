import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from ct_deploy import DeployError, detect
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.sources import image_paths, pictures, sample_images
from tests.support.helpers import lit

PICTURE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def test_a_red_image_gives_one_result_in_every_form(made, tmp_path):
    image, path = lit((64, 64), (3, 3), colour=(0, 0, 255)), tmp_path / "röd [1].PNG"
    Image.fromarray(image[..., ::-1]).save(path, "png")
    frozen = np.asfortranarray(image)
    frozen.flags.writeable = False
    with Image.open(path) as pil:
        forms = [image, frozen, cv2.cvtColor(image, cv2.COLOR_BGR2BGRA), path, str(path), path.read_bytes(), pil]
        forms += [pil.convert("P"), image[::-1, ::-1].copy()[::-1, ::-1]]
        for found in detect(forms, made / "lamp80.onnx"):
            assert (found.names, found.boxes.tolist()) == (["lamp 0"], [[6, 10, 22, 18]])


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_honoured(orientation, turns):
    exif, data = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save(data, "jpeg", exif=exif)
    stored = cv2.imdecode(np.frombuffer(data.getvalue(), np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    for form in data.getvalue(), Image.open(data):
        np.testing.assert_allclose(load_image(form), np.rot90(stored, turns), atol=3)


def test_grey_of_8_and_16_bits():
    grey = PICTURE[..., 0]
    deep = cv2.imencode(".png", grey.astype(np.uint16) << 8)[1].tobytes()
    for form in grey, grey[..., None], deep, Image.open(io.BytesIO(deep)):
        assert (load_image(form) == grey[..., None]).all()
        assert load_image(form).shape == (24, 40, 3)


def huge_png():
    data = cv2.imencode(".png", PICTURE)[1].tobytes()
    return data[:16] + struct.pack(">II", 30000, 30000) + data[24:]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (PICTURE / 255, "not uint8"),
        (PICTURE.transpose(2, 0, 1), "channels come first"),
        (PICTURE[None], "list"),
        (PICTURE[:0], "no pixels"),
        (None, "NoneType"),
        (b"", "not an image"),
        (b"hello", "not an image"),
        (cv2.imencode(".png", PICTURE)[1].tobytes()[:200], "damaged"),
        (huge_png(), "megapixels"),
        ("absent.jpg", "absent.jpg"),
    ],
    ids=range(10),
)
def test_bad_images_name_their_cause(image, message):
    with pytest.raises(DeployError, match=message):
        load_image(image)


def test_a_folder_gives_its_images_but_not_hidden_ones(tmp_path):
    for name in "b.JPG", "a.png", "sub/c.webp", "._b.JPG", ".cache/d.png", "notes.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert [path.name for path in image_paths(tmp_path)] == ["a.png", "b.JPG", "c.webp"]


@pytest.mark.parametrize("length", [12, 600])
def test_a_video_is_read_whole_or_sampled_evenly(tmp_path, length):
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for index in range(length):
        writer.write(np.full((32, 32, 3), 240 * index // length, np.uint8))
    writer.release()
    assert [picture.frame for picture in pictures(tmp_path / "v.avi")] == list(range(length))
    levels = [load_image(path).mean() for path in sample_images(tmp_path / "v.avi", 4, tmp_path)]
    np.testing.assert_allclose(levels, [0, 60, 120, 180], atol=4)
    if length > 100:
        data = (tmp_path / "v.avi").read_bytes()
        (tmp_path / "v.avi").write_bytes(data[: len(data) // 2])
        with pytest.raises(DeployError, match="cut short"):
            list(pictures(tmp_path / "v.avi"))


def test_ordinary_files_of_many_kinds(outside_data):
    unreadable = []
    for path in image_paths(outside_data / "data/formats"):
        try:
            pixels = load_image(path)
        except DeployError:
            unreadable.append(path.name)
            continue
        if path.suffix != ".gif":  # the two readers show transparency differently
            with Image.open(path) as pil:
                np.testing.assert_allclose(load_image(pil), pixels, atol=2, err_msg=path.name)
    unreadable = [name for name in unreadable if not name.endswith(("anim.webp", ".gif"))]  # too new for OpenCV 4.8
    assert unreadable == ["hpredict_cmyk.tiff", "rgb32f_color.tiff"]
