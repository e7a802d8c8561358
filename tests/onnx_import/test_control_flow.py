"""If, Loop, Scan and SequenceMap: results against ONNX Runtime, gradients against differences."""

import numpy as np
import pytest

import tynx
from support.small_models import (
    assert_gradients_match_differences,
    assert_matches_ort,
    assert_same,
    constant,
    graph,
    ints,
    model,
    node,
    normal,
)

BOOL, COUNT = ("bool", []), ("int64", [])


def branching():
    # Both branches define "k" and "out", and read a value and a weight from outside.
    then = graph([node("Mul", "a k", "out")], {}, "out", {"k": normal(3)})
    otherwise = graph(
        [constant("j", normal(3, seed=1)), node("MatMul", "x w", "p"), node("Sub", "p j", "out")],
        {},
        "out",
    )
    nodes = [
        node("MatMul", "x w", "m"),
        node("Tanh", "m", "a"),
        node("ReduceSum", "x", "total", keepdims=0),
        node("Greater", "total zero", "c"),
        node("If", "c", "y", then_branch=then, else_branch=otherwise),
    ]
    return model(nodes, {"x": ["n", 4]}, "y", {"w": normal(4, 3), "zero": np.float32(0)})


@pytest.mark.parametrize("sign", [1, -1])
def test_if_on_data(sign):
    x = sign * np.abs(normal(2, 4))
    assert_matches_ort(branching(), {"x": x}, {"x": -x}, {"x": normal(5, 4)})
    assert_gradients_match_differences(branching(), {"x": x}, ["w", "k", "j"])


def test_if_on_a_shape_stays_inside_a_compiled_step():
    then = graph([node("Mul", "x w", "a")], {}, "a")
    otherwise = graph([node("Add", "x w", "b")], {}, "b")
    nodes = [
        node("Size", "x", "size"),
        node("Equal", "size three", "c"),
        node("If", "c", "y", then_branch=then, else_branch=otherwise),
    ]
    w = normal(3)
    proto = model(nodes, {"x": ["n", 3]}, "y", {"w": w, "three": np.int64(3)})
    assert_matches_ort(proto, *({"x": normal(n, 3)} for n in (2, 1, 4)))
    compiled = tynx.compile(tynx.load(proto, trainable="auto"), fullgraph=True)
    assert_same(compiled(tynx.Tensor(normal(1, 3))), normal(1, 3) * w)
    assert_same(compiled(tynx.Tensor(normal(2, 3))), normal(2, 3) + w)


def looping(trips="n", weights=None):
    body = graph(
        [
            node("MatMul", "h w", "p"),
            node("Gather", "steps i", "row"),
            node("Add", "p row", "q"),
            node("Tanh", "q", "next"),
            node("Identity", "go", "again"),
            node("Mul", "next x", "seen"),
        ],
        {"i": COUNT, "go": BOOL, "h": [2, 3]},
        {"again": BOOL, "next": [2, 3], "seen": [2, 3]},
    )
    nodes = [node("Loop", [trips, "true", "x"], "y all", body=body)]
    weights = {"w": normal(3, 3), "steps": normal(6, 3), "true": np.array(True), **(weights or {})}
    return model(nodes, {"x": [2, 3]} | ({"n": COUNT} if trips == "n" else {}), "y all", weights)


def test_counted_loop():
    feeds = [{"x": normal(2, 3), "n": np.array(n)} for n in (4, 0, 1, 6)]
    assert_matches_ort(looping(), *feeds)
    assert_gradients_match_differences(looping(), feeds[0], ["w", "steps"])


def test_a_loop_of_fixed_length_trains_in_a_compiled_step():
    proto, x = looping("four", {"four": np.int64(4)}), tynx.Tensor(normal(2, 3))
    losses = []
    for wrap in (lambda step: step, lambda step: tynx.compile(step, fullgraph=True)):
        loaded = tynx.load(proto, trainable="auto")
        optimizer = tynx.optim.Adam(loaded.parameters(), lr=0.05)

        def step(x, loaded=loaded, optimizer=optimizer):
            optimizer.zero_grad()
            loss = loaded(x)["all"].square().sum()
            loss.backward()
            optimizer.step()
            return loss

        run = wrap(step)
        losses.append([run(x).item() for _ in range(4)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert losses[0][-1] < losses[0][0]


def test_while_loop_with_a_growing_value_and_a_nested_if():
    double = graph([node("Concat", "v v", "longer", axis=0)], {}, "longer")
    append = graph([node("Concat", "v x", "longer", axis=0)], {}, "longer")
    body = graph(
        [
            node("Less", "i two", "early"),
            node("If", "early", "next", then_branch=double, else_branch=append),
            node("ReduceL1", "next", "norm", keepdims=0),
            node("Less", "norm limit", "again"),
        ],
        {"i": COUNT, "go": BOOL, "v": [None]},
        {"again": BOOL, "next": [None]},
    )
    weights = {"two": np.int64(2), "true": np.array(True)}
    proto = model(
        [node("Loop", ["", "true", "x"], "y", body=body)], {"x": [2], "limit": []}, "y", weights
    )
    x = np.float32([1, -2])
    assert_matches_ort(proto, *({"x": x, "limit": np.array(n, np.float32)} for n in (1, 100, 20)))


def test_a_loop_whose_counter_is_a_slice_bound():
    body = graph(
        [
            node("Unsqueeze", "i zero", "end"),
            node("Slice", "x zero end", "part"),
            node("ReduceSum", "part", "total", keepdims=0),
            node("Identity", "go", "again"),
        ],
        {"i": COUNT, "go": BOOL},
        {"again": BOOL, "total": []},
    )
    proto = model(
        [node("Loop", ["n", ""], "y", body=body)], {"x": [9], "n": COUNT}, "y", {"zero": ints(0)}
    )
    assert_matches_ort(proto, {"x": normal(9), "n": np.array(8)})


def recurrence():
    nodes = [node("MatMul", "h w", "p"), node("Add", "p e", "q"), node("Tanh", "q", "next")]
    return graph(
        [*nodes, node("Neg", "next", "out")], {"h": [3], "e": [3]}, {"next": [3], "out": [3]}
    )


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"scan_input_axes": [1], "scan_output_axes": [-1]},
        {"scan_input_directions": [1], "scan_output_directions": [1]},
    ],
)
def test_scan(layout):
    nodes = [node("Scan", "start x", "last all", body=recurrence(), num_scan_inputs=1, **layout)]
    weights = {"w": normal(3, 3), "start": np.zeros(3, np.float32)}
    proto = model(nodes, {"x": [3, 3]}, "last all", weights)
    assert_matches_ort(proto, {"x": normal(3, 3, seed=1)})
    assert_gradients_match_differences(proto, {"x": normal(3, 3, seed=1)}, ["w"])


def test_scan_of_opset_8_has_a_batch_and_lengths():
    scan = node(
        "Scan", "lengths h0 x", "last all", body=recurrence(), num_scan_inputs=1, directions=[1]
    )
    inputs = {"lengths": ("int64", [2]), "h0": [2, 3], "x": [2, 4, 3]}
    proto = model([scan], inputs, "last all", {"w": normal(3, 3)}, opset=8)
    assert_matches_ort(proto, {"lengths": ints(4, 2), "h0": normal(2, 3), "x": normal(2, 4, 3)})


def test_sequence_map():
    body = graph(
        [node("Mul", "item gain", "p"), node("Add", "p b", "out")],
        {"item": None, "gain": None},
        "out",
    )
    nodes = [
        node("SplitToSequence", "x", "parts"),
        node("SequenceMap", "parts g", "mapped", body=body),
        node("ConcatFromSequence", "mapped", "y", axis=0),
    ]
    proto = model(nodes, {"x": ["n", 3]}, "y", {"g": normal(3), "b": normal(3, seed=1)})
    assert_matches_ort(proto, {"x": normal(4, 3)}, {"x": normal(2, 3)})
    assert_gradients_match_differences(proto, {"x": normal(4, 3)}, ["g", "b"])


def test_an_error_in_a_body_names_both_nodes():
    with pytest.raises(IndexError, match=r"'y' \(Loop\).*row"):
        tynx.Session(looping()).run(None, {"x": normal(2, 3), "n": np.array(7)})
