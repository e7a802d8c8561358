"""Sizes that are computed from a dynamic one follow it in the file."""

import io

import pytest

import tynx
from support.small_models import assert_same, ort_session
from tynx.nn import functional as F


def centre_crop(x):
    top = (x.shape[2] - 4) // 2
    return x[:, :, top : top + 4] * 2


FUNCTIONS = {
    "centre crop": centre_crop,
    "by 0.7": lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
    "by a root": lambda x: F.interpolate(x, scale_factor=2**0.5),
    "by 1.1, recomputed": lambda x: F.interpolate(x, scale_factor=1.1, recompute_scale_factor=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_file_follows_the_input(name, tmp_path):
    function, file = FUNCTIONS[name], io.BytesIO()
    axes = {"x": {2: "height"}}
    tynx.onnx.export(
        function, (tynx.randn(1, 2, 12, 9),), file, input_names=["x"], dynamic_axes=axes
    )
    (tmp_path / "model.onnx").write_bytes(file.getvalue())
    session = ort_session(tmp_path / "model.onnx")
    for height in (2, 3, 10, 17, 90, 100, 170):  # In floats, 90 * 0.7 is less than 63.
        x = tynx.randn(1, 2, height, 9)
        assert_same(function(x), session.run(None, {"x": x.numpy()})[0], 1e-4)
