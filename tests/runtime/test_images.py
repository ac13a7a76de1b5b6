import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ct_deploy import DeployError, detect
from ct_deploy.runtime.images import image_size, load_image
from ct_deploy.runtime.sources import image_paths, sample_images
from ct_deploy.runtime.video import frames, video_writer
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


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_honoured(tmp_path, orientation, kind):
    exif, path = Image.Exif(), tmp_path / "image"
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save(path, kind, exif=exif)
    with Image.open(path) as pil, Image.open(path) as twin:
        expected = np.asarray(ImageOps.exif_transpose(twin))[..., ::-1]
        assert expected.shape == ((24, 40, 3) if orientation < 5 else (40, 24, 3))
        for form in path, path.read_bytes(), pil, pil:
            np.testing.assert_array_equal(load_image(form), expected)
    assert image_size(path) == expected.shape[1::-1]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif", ".webp", ".ppm"])
def test_a_file_has_the_pixels_that_opencv_reads(suffix):
    data = cv2.imencode(suffix, PICTURE)[1]
    np.testing.assert_array_equal(load_image(data.tobytes()), cv2.imdecode(data, cv2.IMREAD_COLOR))


def saved(kind, **options):
    Image.fromarray(PICTURE).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_malformed_exif_is_passed_over(kind):
    np.testing.assert_array_equal(load_image(saved(kind, exif=b"Exif\0\0" + b"junk" * 9)), load_image(saved(kind)))


def test_a_trimmed_mp4_is_not_taken_for_a_cut_one(tmp_path):
    with video_writer(tmp_path / "v.mp4", (64, 64), 10) as write:
        for _ in range(100):
            write(lit((64, 64)))
    data = bytearray((tmp_path / "v.mp4").read_bytes())
    struct.pack_into(">I", data, data.index(b"elst") + 12, 5000)  # show only the first five seconds
    (tmp_path / "v.mp4").write_bytes(data)
    assert len(list(frames(tmp_path / "v.mp4"))) == 50


def test_flawed_and_damaged_files_print_nothing(capfd):
    jpeg = saved("jpeg")
    flawed = [
        jpeg[:-2] + bytes(30) + jpeg[-2:],
        saved("png", icc_profile=b"x" * 200),
        saved("tiff", tiffinfo={34000: "x"}),
    ]
    for data, clean in zip(flawed, [jpeg, saved("png"), saved("png")], strict=True):
        np.testing.assert_array_equal(load_image(data), load_image(clean))
    for kind in "jpeg", "png", "bmp", "tiff", "webp":
        with pytest.raises(DeployError, match="cut short"):
            load_image(saved(kind)[:-150])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("size", [(1, 1), (2000, 50), (8660, 5774)])
def test_extreme_sizes(made, size):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    image[-400:, -400:, 0] = 255
    found = detect(cv2.imencode(".jpg", image)[1].tobytes(), made / "lamp1.onnx", threshold=1e-4)
    assert len(found)
    assert ((found.boxes >= 0) & (found.boxes <= size * 2)).all()
    assert size == (1, 1) or found.boxes[0, 2] > size[0] - 410


def test_grey_of_8_and_16_bits():
    grey = PICTURE[..., 0]
    deep = cv2.imencode(".png", grey.astype(np.uint16) << 8)[1].tobytes()
    for form in grey, grey[..., None], deep, Image.open(io.BytesIO(deep)):
        assert (load_image(form) == grey[..., None]).all()
        assert load_image(form).shape == (24, 40, 3)


def huge_png():
    data = saved("png")
    header = data[12:16] + struct.pack(">II", 30000, 30000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def huge_jpeg():
    data = saved("jpeg")
    return data.replace(struct.pack(">HH", 24, 40), struct.pack(">HH", 30000, 30000))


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
        (huge_jpeg(), "175 megapixels"),
        ("absent.jpg", "absent.jpg"),
    ],
    ids=range(11),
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
    assert [seconds for _, seconds, _ in frames(tmp_path / "v.avi")] == pytest.approx(np.arange(length) / 10)
    levels = [load_image(path).mean() for path in sample_images(tmp_path / "v.avi", 4, tmp_path)]
    np.testing.assert_allclose(levels, [0, 60, 120, 180], atol=4)
    if length > 100:
        data = (tmp_path / "v.avi").read_bytes()
        (tmp_path / "v.avi").write_bytes(data[: len(data) // 2])
        with pytest.raises(DeployError, match="cut short"):
            list(frames(tmp_path / "v.avi"))


def test_ordinary_files_of_many_kinds(outside_data):
    unreadable = []
    for path in image_paths(outside_data / "data/formats"):
        try:
            pixels = load_image(path)
        except DeployError:
            unreadable.append(path.name)
            continue
        with Image.open(path) as pil:
            np.testing.assert_array_equal(load_image(pil), pixels, err_msg=path.name)
        if path.suffix != ".gif" and "anim" not in path.name:  # OpenCV shows transparency in its own way
            np.testing.assert_allclose(cv2.imread(str(path)), pixels, atol=2, err_msg=path.name)
    assert unreadable == ["hpredict_cmyk.tiff", "rgb32f_color.tiff"]
