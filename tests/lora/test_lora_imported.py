import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import tynx
from tynx import lora, nn
from tynx.nn import functional as F

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 32)).astype(np.float32)
LABELS = RANDOM.integers(0, 4, 24)
W1, W2 = (RANDOM.normal(size=s).astype(np.float32) / 5 for s in ((32, 16), (16, 4)))
B1, B2 = (RANDOM.normal(size=n).astype(np.float32) for n in (16, 4))
NAMES = ["fc1.weight", "fc2.weight"]
node = helper.make_node


def write(path, nodes, weights, dtype=np.float32, domains=()):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = {"fc1.bias": B1, "fc2.bias": B2} | weights
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("x", code, ["batch", 32])],
        [helper.make_tensor_value_info("y", code, ["batch", 4])],
        [
            numpy_helper.from_array(w.astype(dtype) if w.dtype == np.float32 else w, name)
            for name, w in weights.items()
        ],
    )
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(d, 1) for d in domains)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


SECOND_LAYER = [
    node("Tanh", ["h"], ["t"]),
    node("MatMul", ["t", "fc2.weight"], ["p2"]),
    node("Add", ["p2", "fc2.bias"], ["y"]),
]


def matmul(path, dtype=np.float32):
    first = [node("MatMul", ["x", "fc1.weight"], ["p1"]), node("Add", ["p1", "fc1.bias"], ["h"])]
    write(path, first + SECOND_LAYER, {"fc1.weight": W1, "fc2.weight": W2}, dtype)


def gemm(path):
    nodes = [
        node("Gemm", ["x", "fc1.weight", "fc1.bias"], ["h"], transB=1, alpha=0.5),
        node("Tanh", ["h"], ["t"]),
        node("Transpose", ["fc2.weight"], ["turned"]),
        node("Gemm", ["t", "turned", "fc2.bias"], ["y"]),
    ]
    write(path, nodes, {"fc1.weight": W1.T, "fc2.weight": W2.T})


def shared(path):
    """One weight serves two products, and something that is no product."""
    nodes = [
        node("MatMul", ["x", "fc1.weight"], ["p1"]),
        node("Abs", ["x"], ["size"]),
        node("Gemm", ["size", "fc1.weight", "fc1.bias"], ["p3"]),
        node("ReduceSum", ["fc1.weight"], ["total"]),
        node("Sum", ["p1", "p3"], ["both"]),
        node("Div", ["both", "total"], ["h"]),
    ]
    write(path, nodes + SECOND_LAYER, {"fc1.weight": W1, "fc2.weight": W2})


def half(path):
    matmul(path, np.float16)


def dynamic_int8(path):
    matmul(path)
    # On AVX2, ONNX Runtime saturates sums of products of full-range weights.
    quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=True)


def dequantised(path):
    scale = np.abs(W1).max(0) / 127
    nodes = [
        node("DequantizeLinear", ["fc1.weight_quantized", "scale"], ["w"], axis=1),
        node("Gemm", ["x", "w", "fc1.bias"], ["h"]),
    ]
    weights = {"fc1.weight_quantized": np.round(W1 / scale).astype(np.int8), "scale": scale}
    write(path, nodes + SECOND_LAYER, weights | {"fc2.weight": W2})


def four_bits(path):
    inputs = ["x", "fc1.weight_Q4", "scale", "", "", "fc1.bias"]
    first = node("MatMulNBits", inputs, ["h"], domain="com.microsoft", K=32, N=16, block_size=16)
    first.attribute.append(helper.make_attribute("bits", 4))
    packed = np.random.default_rng(1).integers(0, 256, (16, 2, 8), np.uint8)
    weights = {"fc1.weight_Q4": packed, "scale": np.full(32, 0.04, np.float32), "fc2.weight": W2}
    write(path, [first, *SECOND_LAYER], weights, domains=["com.microsoft"])


def reference(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def error(a, b):
    a, b = (np.asarray(x.detach() if isinstance(x, tynx.Tensor) else x, np.float64) for x in (a, b))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def operators(path):
    return [each.op_type for each in onnx.load(path).graph.node]


def train(model, x):
    optimizer = tynx.optim.Adam(model.parameters(), lr=0.02)

    @tynx.compile(fullgraph=True)
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss

    return [step(x, tynx.Tensor(LABELS)).item() for _ in range(60)]


@pytest.mark.filterwarnings("ignore:some weights")
@pytest.mark.parametrize(
    "build", [matmul, gemm, shared, half, dynamic_int8, dequantised, four_bits]
)
def test_adapters_train_and_ship_apart_attached_or_merged(build, tmp_path):
    source, attached, merged = (tmp_path / f"{name}.onnx" for name in ("a", "b", "c"))
    build(source)
    array = X.astype(np.float16) if build is half else X
    x, close = tynx.from_numpy(array), 3e-3 if build is half else 1e-5
    model = tynx.load(source, trainable="auto")
    assert lora.add(model, rank=4, alpha=8) == NAMES
    # Activations are no longer rounded to 8 bits.
    assert error(model(x), reference(source, array)) < (1e-2 if build is dynamic_int8 else close)

    losses = train(model, x)
    assert losses[-1] < 0.3 * losses[0]
    assert np.abs(model.get_parameter("fc1.lora_B").detach().numpy()).max() > 0.01
    tuned = model(x)
    model.save(attached)
    onnx.checker.check_model(attached, full_check=True)
    assert error(tuned, reference(attached, array)) < close
    original = {t.name: t for t in onnx.load(source).graph.initializer if len(t.dims) > 1}
    for tensor in onnx.load(attached).graph.initializer:
        expected = numpy_helper.to_array(original.pop(tensor.name, tensor))
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), expected)
    assert not original

    lora.save(model, tmp_path / "adapters")
    fresh = tynx.load(source, trainable="auto")
    lora.load(fresh, tmp_path / "adapters")
    assert error(fresh(x), tuned) < 1e-6

    assert lora.merge(model) == NAMES
    model.save(merged)
    onnx.checker.check_model(merged, full_check=True)
    assert error(tuned, reference(merged, array)) < close
    assert not any("lora" in tensor.name for tensor in onnx.load(merged).graph.initializer)
    if build in (matmul, gemm, shared, half):
        assert operators(merged) == operators(source)


def test_removing_adapters_gives_the_original_graph_back(tmp_path):
    gemm(tmp_path / "a.onnx")
    model = tynx.load(tmp_path / "a.onnx", trainable="auto")
    lora.add(model, "fc2", rank=2)
    lora.add(model, "fc1", rank=3)
    train(model, tynx.Tensor(X))
    model = pickle.loads(pickle.dumps(model))
    lora.remove(model)
    model.save(tmp_path / "b.onnx")
    assert onnx.load(tmp_path / "b.onnx").graph == onnx.load(tmp_path / "a.onnx").graph


def test_one_file_of_adapters_serves_an_imported_model_and_its_authored_twin(tmp_path):
    matmul(tmp_path / "a.onnx")
    imported = tynx.load(tmp_path / "a.onnx", trainable="auto")
    lora.add(imported)
    train(imported, tynx.Tensor(X))
    lora.save(imported, tmp_path / "adapters")
    twin = nn.ModuleDict({"fc1": nn.Linear(32, 16), "fc2": nn.Linear(16, 4)})
    state = {"fc1.weight": W1.T, "fc2.weight": W2.T, "fc1.bias": B1, "fc2.bias": B2}
    twin.load_state_dict({name: tynx.Tensor(value) for name, value in state.items()})
    lora.load(twin, tmp_path / "adapters")
    x = tynx.Tensor(X)
    assert error(twin["fc2"](twin["fc1"](x).tanh()), imported(x)) < 1e-5


def test_a_composed_model_is_adapted_in_both_parts(tmp_path):
    matmul(tmp_path / "a.onnx")
    model = nn.Sequential(tynx.load(tmp_path / "a.onnx", trainable="fc2.bias"), nn.Linear(4, 4))
    assert lora.add(model, "fc1", "1", rank=2) == ["0.fc1.weight", "1.weight"]
    x = tynx.Tensor(X)
    train(model, x)
    tuned = model(x)
    lora.merge(model)
    tynx.onnx.export(model, x, tmp_path / "b.onnx", input_names=["x"])
    assert error(reference(tmp_path / "b.onnx", X), tuned) < 1e-5


def test_a_session_is_refused_with_the_remedy(tmp_path):
    matmul(tmp_path / "a.onnx")
    with pytest.raises(TypeError, match='trainable="auto"'):
        lora.add(tynx.load(tmp_path / "a.onnx"))
