"""The plot of the learning benchmark's curves."""

import pytest

from benchmarks.plot import draw
from mtsac.errors import InputError


def test_each_curve_is_drawn_in_minutes_under_its_name(tmp_path):
    (file := tmp_path / "seed-7.json").write_text('{"curve": [[100, 30, 0.25], [200, 90, 1.0]]}')
    (line,) = draw([file]).axes[0].lines
    assert (line.get_label(), line.get_xydata().tolist()) == ("seed-7", [[0.5, 0.25], [1.5, 1.0]])


@pytest.mark.parametrize("text", [None, "", "[]", "{}", '{"curve": []}'])
def test_a_file_that_is_not_a_curve_is_refused_by_name(tmp_path, text):
    if text is not None:
        (tmp_path / "other").write_text(text)
    with pytest.raises(InputError, match="other is not a curve file"):
        draw([tmp_path / "other"])
