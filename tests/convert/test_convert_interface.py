"""What `convert` refuses, what it leaves on disk, and its command."""

import numpy as np
import onnx
import pytest

import tynx
from support.conversion_cases import for_some_sizes
from support.converted import assert_same, converted, import_model, run
from support.small_models import graph, ints, mlp, model, node, normal, ort_run
from tynx._cli import main

TARGETS = ["tynx", "torch", "burn"]


def branch(op_type):
    return graph([node(op_type, "x", op_type)], {}, op_type)


REFUSED = {
    "data-dependent shape": model(
        [node("NonZero", "x", "y", name="it")], {"x": [3]}, {"y": ("int64", None)}
    ),
    "shape from an input": model(
        [node("Reshape", "x to", "y", name="it")], {"x": [6], "to": ("int64", [2])}, "y"
    ),
    "branch": model(
        [node("If", "c", "y", name="it", then_branch=branch("Abs"), else_branch=branch("Neg"))],
        {"x": [3], "c": ("bool", [])},
        "y",
    ),
    "strings": model([node("Cast", "x", "y", name="it", to=1)], {"x": ("object", [2])}, "y"),
    "sequence": model([node("SplitToSequence", "x", "y", name="it")], {"x": [3, 2]}, "y"),
    "decomposed over a dynamic length": model(
        [node("RNN", ["x", "W", "R", "", "lengths"], "y", name="it", hidden_size=2)],
        {"x": ["length", 1, 3], "lengths": ("int32", [1])},
        "y",
        {"W": normal(1, 2, 3), "R": normal(1, 2, 2)},
    ),
    "loop over a dynamic length": model(
        [node("RNN", "x W R", "y", name="it", hidden_size=2, clip=1.0)],
        {"x": ["length", 1, 3]},
        "y",
        {"W": normal(1, 2, 3), "R": normal(1, 2, 2)},
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_node_and_writes_nothing(reason, target, tmp_path):
    with pytest.raises(tynx.onnx.ConversionError, match="node 'it'"):
        tynx.onnx.convert(REFUSED[reason], target, tmp_path / "new/folder")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "proto"),
    [
        (
            "torch",
            model(
                [node("Div", "x x", "y", name="it")], {"x": ("uint64", [2])}, {"y": ("uint64", [2])}
            ),
        ),
        ("burn", model([node("TopK", "x k", "y i", name="it")], {"x": [4]}, "y", {"k": ints(2)})),
    ],
)
def test_a_refusal_by_one_target_leaves_earlier_files_as_they_were(target, proto, tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(tynx.onnx.ConversionError, match="node 'it'"):
        tynx.onnx.convert(proto, target, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.py": "mine"}


def test_converting_again_gives_the_same_bytes_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = {path: path.read_bytes() for path in tynx.onnx.convert(mlp(), "burn", tmp_path)}
    assert {path: path.read_bytes() for path in tynx.onnx.convert(mlp(), "burn", tmp_path)} == first
    names = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert names == {"Cargo.toml", "model.bpk", "src", "src/lib.rs", "src/model.rs", "notes.txt"}


def test_a_fixed_size_unrolls_a_loop_and_is_checked(tmp_path):
    proto, x = REFUSED["loop over a dynamic length"], normal(4, 1, 3)
    ours = converted("tynx", proto, tmp_path, shapes={"x": [4, 1, 3]})
    assert_same(run("tynx", ours, [x]), ort_run(proto, {"x": x}))
    with pytest.raises(ValueError, match="size 4 on axis 0"):
        run("tynx", ours, [normal(5, 1, 3)])


def test_a_batch_that_is_dynamic_in_name_only_is_fixed(tmp_path):
    proto = model([node("Reshape", "x to", "y")], {"x": ["batch", 2, 3]}, "y", {"to": ints(1, 6)})
    ours, x = converted("tynx", proto, tmp_path), normal(1, 2, 3)
    assert_same(run("tynx", ours, [x]), [x.reshape(1, 6)])
    with pytest.raises(ValueError, match="size 1 on axis 0"):
        run("tynx", ours, [normal(2, 2, 3)])


def test_sizes_that_take_another_path_are_refused_when_they_come(tmp_path):
    proto, feeds = for_some_sizes()
    with pytest.warns(UserWarning, match="node '(pad|resize)'.* unless"):
        ours = converted("tynx", proto, tmp_path)
    for feed in feeds:
        assert_same(run("tynx", ours, feed.values()), ort_run(proto, feed))
    with pytest.raises(ValueError, match="expected height >= 2"):
        run("tynx", ours, [normal(1, 1, 1, 4)])
    with pytest.raises(ValueError, match=r"expected width - 2 \* \(width // 2\) == 0"):
        run("tynx", ours, [normal(1, 1, 4, 5)])


def test_an_input_without_a_rank_needs_a_shape(tmp_path):
    proto = model([node("Relu", "x", "y")], {"x": None}, "y")
    with pytest.raises(tynx.onnx.ConversionError, match="--shape"):
        tynx.onnx.convert(proto, "tynx", tmp_path)
    ours, x = converted("tynx", proto, tmp_path, shapes={"x": ["n", 2]}), normal(5, 2)
    assert_same(run("tynx", ours, [x]), [np.maximum(x, 0)])


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="got 'jax'"):
        tynx.onnx.convert(mlp(), "jax", tmp_path)
    with pytest.raises(ValueError, match="no input named 'z'"):
        tynx.onnx.convert(mlp(), "tynx", tmp_path, shapes={"z": [1, 4]})
    with pytest.raises(ValueError, match=r"fit \['batch', 4\], got \[1, 5\]"):
        tynx.onnx.convert(mlp(), "tynx", tmp_path, shapes={"x": [1, 5]})
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        tynx.onnx.convert(mlp(), "tynx", tmp_path / "file/inside")


def test_the_command(tmp_path, capsys):
    onnx.save(mlp(), path := tmp_path / "m.onnx")
    words = ["convert", str(path), "--to", "tynx", "-o", str(tmp_path / "out")]
    assert main([*words, "--shape", "x=rows,4"]) == 0
    assert "model.safetensors" in capsys.readouterr().out
    module, x = import_model(tmp_path / "out"), normal(3, 4)
    assert "[rows, 4]" in module.Model.forward.__doc__
    assert_same(run("tynx", module.load(), [x]), ort_run(mlp(), {"x": x}))

    onnx.save(REFUSED["branch"], path)
    assert main(words) == 1
    assert capsys.readouterr().err.startswith("tynx: cannot convert node 'it' (If)")


@pytest.mark.parametrize("has_ruff", [True, False])
def test_python_is_the_same_program_with_ruff_and_without(has_ruff, tmp_path, monkeypatch):
    names = [f"a_rather_long_name_for_input_{index}" for index in range(4)]
    source = model([node("Sum", names, "y")], {name: [2] for name in names}, "y")
    if not has_ruff:
        monkeypatch.setenv("PATH", "")
        monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    arrays = [normal(2) + np.float32(index) for index in range(4)]
    assert_same(run("tynx", converted("tynx", source, tmp_path), arrays), [sum(arrays)])
    longest = max(map(len, (tmp_path / "model.py").read_text().splitlines()))
    assert (longest <= 88) == has_ruff
