import math

import numpy as np
import pytest

from ct_deploy import DeployError
from ct_deploy.runtime.framing import Framing

MMDET = Framing(always_pad=True)
FIT = Framing(resize="fit", target=(383, 383), always_pad=True)
STRETCH = Framing(resize="stretch", target=(320, 200))
TOP_LEFT = Framing(resize="fit", target=(1333, 800), centred=False, round_down=True)
RULES = [MMDET, FIT, STRETCH, TOP_LEFT, *(rule.on_canvas((512, 288)) for rule in (MMDET, FIT, STRETCH))]


@pytest.mark.parametrize(
    ("rule", "image", "scaled", "canvas", "corner"),
    [
        (MMDET, (320, 240), (320, 240), (352, 256), (16, 8)),
        (MMDET, (333, 217), (333, 217), (352, 224), (10, 4)),  # not (352 - 333) // 2
        (MMDET, (1920, 1080), (1920, 1080), (1952, 1088), (16, 4)),
        (MMDET, (1, 1), (1, 1), (32, 32), (16, 16)),
        (Framing(), (320, 240), (320, 240), (320, 256), (0, 8)),
        (FIT, (512, 342), (383, 256), (384, 288), (1, 16)),
        (Framing(resize="fit", target=(600, 300)), (100, 400), (150, 600), (160, 608), (5, 4)),
        (TOP_LEFT, (225, 300), (800, 1066), (800, 1088), (0, 0)),
        (STRETCH, (50, 900), (320, 200), (320, 224), (0, 12)),
        (MMDET.on_canvas((512, 288)), (1920, 1080), (512, 288), (512, 288), (0, 0)),
        (MMDET.on_canvas((512, 288)), (100, 50), (100, 50), (512, 288), (206, 119)),
        (FIT.on_canvas((512, 288)), (100, 50), (512, 256), (512, 288), (0, 16)),
    ],
)
def test_placement(rule, image, scaled, canvas, corner):
    placement = rule.place(image)
    assert (placement.scaled, placement.canvas, placement.corner) == (scaled, canvas, corner)


@pytest.mark.parametrize("rule", RULES)
def test_any_image_fits_its_canvas_and_its_corners_map_back(rule):
    for size in np.exp(np.random.default_rng(0).uniform(0, 11, (2000, 2))).astype(int).tolist():
        place = rule.place(tuple(size))
        far = np.add(place.corner, place.scaled)
        assert min(place.corner) >= 0
        assert (far <= place.canvas).all()
        assert not np.any(np.mod(place.canvas, 32))
        assert math.prod(place.canvas) <= rule.max_area
        back = place.to_image(np.array([[*place.corner, *far]], np.float32))
        np.testing.assert_allclose(back[0], [0, 0, *size], rtol=1e-5)


@pytest.mark.parametrize("size", [(333, 217), (50, 2000), (512, 512), (40_000, 90)])
def test_a_warp_puts_a_mark_where_its_box_comes_back(size):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    image[:, : size[0] // 2] = 255
    canvas, place = Framing(resize="warp", target=(512, 512), canvas=(512, 512)).frame(image)
    edge = np.flatnonzero(canvas[0, :, :, 0].max(axis=0) > 127)[-1] + 1
    assert place.to_image(np.float32([[edge, 0, edge, 0]]))[0, 0] == pytest.approx(size[0] / 2, abs=max(size) / 400 + 1)
    assert place.is_copy == (size == (512, 512))


def test_a_crop_is_padded_with_the_colour_and_not_with_its_surroundings():
    whole = np.full((100, 100, 3), 200, np.uint8)
    canvas, place = Framing(pad_colour=(1, 2, 3)).frame(whole[30:50, 30:50])
    assert place.corner == (6, 6)
    assert (canvas[0, 6:26, 6:26] == 200).all()
    assert (canvas[0] == (1, 2, 3)).all(axis=2).sum() == 32 * 32 - 20 * 20


@pytest.mark.parametrize(("size", "cure"), [((500, 280), "512x288"), ((0, 32), "range"), ((32000, 32000), "range")])
def test_a_bad_canvas_is_refused(size, cure):
    with pytest.raises(DeployError, match=cure):
        MMDET.on_canvas(size)
