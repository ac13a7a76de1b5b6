import itertools

import pytest
import torch

from ct_deploy.networks.peaks import top_peaks


def peaks_by_loops(heat, window):
    classes, height, width = heat.shape
    reach = window // 2
    for label, row, column in itertools.product(range(classes), range(height), range(width)):
        value = heat[label, row, column]
        around = heat[label, max(row - reach, 0) : row + reach + 1, max(column - reach, 0) : column + reach + 1]
        earlier = [(row - 1, column - 1), (row - 1, column), (row - 1, column + 1), (row, column - 1)] * (window > 1)
        if value == around.max() and all(heat[label, y, x] < value for y, x in earlier if y >= 0 and 0 <= x < width):
            yield row * width + column, label


@pytest.mark.parametrize("window", [1, 3, 5])
@pytest.mark.parametrize("seed", range(6))
def test_peaks_equal_those_of_plain_loops_on_maps_full_of_ties(seed, window):
    torch.manual_seed(seed)
    heat = torch.randint(-6, 3, (2, 1 + seed % 3, 5, 4 + seed)).float()
    scores, cells, labels = top_peaks(heat, 200, window, stride=8)
    for image in range(2):
        kept = scores[image] > 0
        found = list(zip(cells[image, kept].tolist(), labels[image, kept].tolist(), strict=True))
        assert sorted(found) == sorted(peaks_by_loops(heat[image], window))
        expected = heat[image].flatten(1)[labels[image, kept], cells[image, kept]].sigmoid()
        torch.testing.assert_close(scores[image, kept], expected)
