"""A model over protobuf's limit of 2 GiB."""

import numpy as np
from onnx import TensorProto

import tynx
from support.small_models import assert_same, ints, model, node, normal, ort_run

ROWS, WIDTH = 540_000, 1024


def test_over_two_gigabytes_load_run_and_save(tmp_path):
    last = normal(WIDTH)
    with open(tmp_path / "table.bin", "wb") as data:
        data.seek((ROWS - 1) * last.nbytes)
        data.write(last.tobytes())
    nodes = [node("Gather", "table ids", "rows"), node("Add", "rows bias", "y")]
    proto = model(nodes, {"ids": ("int64", [2])}, "y", {"bias": last})
    table = proto.graph.initializer.add(name="table", dims=[ROWS, WIDTH], data_type=1)
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    path, feed = tmp_path / "large.onnx", {"ids": ints(0, ROWS - 1)}
    path.write_bytes(proto.SerializeToString())

    loaded = tynx.load(path, trainable=["bias"])
    assert_same(loaded(feed), np.stack([last, 2 * last]))
    loaded.bias.data.neg_()
    loaded.save(path)
    del loaded
    assert_same(ort_run(path, feed), [np.stack([-last, 0 * last])])
    for written in tmp_path.iterdir():
        written.unlink()
