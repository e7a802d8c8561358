"""Small models that every conversion target must get right, each with feeds of several sizes."""

import numpy as np

from support.small_models import ints, model, node, normal

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def feeds(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


@case
def cnn():
    nodes = [
        node("Conv", "x stem.weight stem.bias", "a", pads=[1, 1, 1, 1], strides=[2, 2]),
        node("BatchNormalization", "a bn.weight bn.bias bn.running_mean bn.running_var", "b"),
        node("Clip", "b low high", "c"),
        node("Conv", "c depthwise.weight", "d", group=4, pads=[0, 1, 1, 2], dilations=[1, 2]),
        node("LeakyRelu", "d", "e", alpha=0.1),
        node("MaxPool", "e", "f", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        node("ConvTranspose", "f up.weight up.bias", "g", strides=[2, 2], output_padding=[1, 0]),
        node("AveragePool", "g", "h", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        node("Reshape", "h rows", "i"),
        node("GlobalAveragePool", "h", "j"),
        node("Flatten", "j", "k"),
        node("Gemm", "k fc.weight fc.bias", "y", transB=1),
    ]
    weights = {
        "stem.weight": normal(4, 3, 3, 3),
        "stem.bias": normal(4),
        "bn.weight": normal(4, seed=1),
        "bn.bias": normal(4, seed=2),
        "bn.running_mean": normal(4, seed=3),
        "bn.running_var": normal(4, seed=4) ** 2 + 0.5,
        "low": np.float32(0),
        "high": np.float32(6),
        "depthwise.weight": normal(4, 1, 2, 2),
        "up.weight": normal(4, 6, 2, 2),
        "up.bias": normal(6),
        "rows": ints(0, 3, 2, -1),
        "fc.weight": normal(5, 6),
        "fc.bias": normal(5),
    }
    proto = model(nodes, {"x": ["batch", 3, "height", "width"]}, "y i", weights)
    return proto, feeds((1, 3, 9, 12), (3, 3, 14, 7))


@case
def transformer():
    def heads(name, perm):
        return [
            node("MatMul", f"normed {name}.weight", f"{name}0"),
            node("Reshape", f"{name}0 split", f"{name}1"),
            node("Transpose", f"{name}1", name, perm=perm),
        ]

    nodes = [
        node("Shape", "ids", "length", start=1),
        node("Slice", "positions zero length zero", "where"),
        node("Gather", "tokens.weight ids", "what"),
        node("Add", "what where", "hidden"),
        node("LayerNormalization", "hidden norm.weight norm.bias", "normed", epsilon=1e-3),
        *heads("q", [0, 2, 1, 3]),
        *heads("k", [0, 2, 3, 1]),
        *heads("v", [0, 2, 1, 3]),
        node("MatMul", "q k", "raw"),
        node("Mul", "raw scale", "scores"),
        node("Unsqueeze", "keep middle", "keep4"),
        node("Where", "keep4 nothing much", "bias"),
        node("Add", "scores bias", "masked"),
        node("Softmax", "masked", "shares"),
        node("MatMul", "shares v", "mixed"),
        node("Transpose", "mixed", "turned", perm=[0, 2, 1, 3]),
        node("Reshape", "turned merge", "joined"),
        node("Gelu", "joined", "active", approximate="tanh"),
        node("Transpose", "tokens.weight", "tied"),
        node("MatMul", "active tied", "logits"),
        node("Gather", "logits last", "y", axis=1),
        node("Slice", "logits zero three one", "head"),
        node("Shape", "logits", "shape"),
    ]
    weights = {
        "positions": normal(40, 8),
        "tokens.weight": normal(11, 8),
        "norm.weight": normal(8, seed=1),
        "norm.bias": normal(8, seed=2),
        **{f"{name}.weight": normal(8, 8, seed=ord(name)) / 3 for name in "qkv"},
        "zero": ints(0),
        "one": ints(1),
        "three": ints(3),
        "last": np.int64(-1),
        "split": ints(0, 0, 2, 4),
        "merge": ints(0, 0, 8),
        "middle": ints(1, 2),
        "scale": np.float32(0.3),
        "nothing": np.float32(0),
        "much": np.float32(-1e4),
    }
    inputs = {"ids": ("int64", ["batch", "length"]), "keep": ("bool", ["batch", "length"])}
    outputs = {"y": None, "head": None, "shape": ("int64", [3])}
    random = np.random.default_rng(0)
    return model(nodes, inputs, outputs, weights, opset=20), [
        {"ids": random.integers(-11, 11, shape), "keep": np.indices(shape).sum(0) % 3 < 2}
        for shape in ((1, 1), (2, 2), (3, 7))
    ]


@case
def quantised():
    nodes = [
        node("QuantizeLinear", "x x_scale x_zero", "q"),
        node("DequantizeLinear", "q x_scale x_zero", "a"),
        node("DequantizeLinear", "w w_scale w_zero", "weight", axis=0),
        node("Gemm", "a weight", "b", transB=1),
        node("QuantizeLinear", "b w_scale w_zero", "y", axis=1),
    ]
    weights = {
        "x_scale": np.float32(1 / 64),
        "x_zero": np.uint8(120),
        "w": (normal(3, 40) * 40).astype(np.int8),
        "w_scale": np.float32([1 / 16, 1 / 32, 1 / 4]),
        "w_zero": np.int8([3, -2, 0]),
    }
    outputs = {"y": ("int8", None), "q": ("uint8", None), "b": None}
    return model(nodes, {"x": ["batch", 40]}, outputs, weights), feeds((1, 40), (5, 40))


@case
def fused_by_onnx_runtime():
    ms = {"domain": "com.microsoft"}
    nodes = [
        node("FusedMatMul", "x w", "a", alpha=0.5, transB=1, **ms),
        node("BiasGelu", "a bias", "b", **ms),
        node("SkipLayerNormalization", "b x gamma beta", "c", epsilon=1e-5, **ms),
        node("Attention", "c qkv qkv_bias", "d", num_heads=2, **ms),
        node("FastGelu", "d", "e", **ms),
        node("QuickGelu", "e", "y", **ms),
    ]
    weights = {name: normal(8, seed=i) for i, name in enumerate(("bias", "gamma", "beta"))}
    weights |= {"w": normal(8, 8), "qkv": normal(8, 24) / 3, "qkv_bias": normal(24)}
    proto = model(nodes, {"x": ["batch", "length", 8]}, "y", weights, domains=["com.microsoft"])
    return proto, feeds((1, 3, 8), (2, 5, 8))


def for_some_sizes():
    """Reflection needs two rows, and resizing to an even width is a repeat. Both are checked."""
    nodes = [
        node("Pad", "x pads", "padded", mode="reflect", name="pad"),
        node("MaxPool", "padded", "half", kernel_shape=[1, 2], strides=[1, 2]),
        node("Shape", "padded", "size"),
        node("Resize", ["half", "", "", "size"], "y", name="resize"),
    ]
    weights = {"pads": ints(0, 0, 1, 0, 0, 0, 1, 0)}
    proto = model(nodes, {"x": [1, 1, "height", "width"]}, "y", weights)
    return proto, feeds((1, 1, 2, 2), (1, 1, 5, 6))


def _verification_network(shape, first_nodes, weight_first=False):
    """As ACAS Xu's files: opset 8, IR version 3, and every weight listed as an input."""
    nodes, weights, value = list(first_nodes), {"mean": normal(*shape)}, "flat"
    for index, (inputs, outputs) in enumerate([(5, 50), (50, 50), (50, 5)], 1):
        w, b = f"Operation_{index}_MatMul_W", f"Operation_{index}_Add_B"
        weights[w] = (
            normal(*(outputs, inputs) if weight_first else (inputs, outputs), seed=index) / 5
        )
        weights[b] = normal(outputs, seed=index)
        nodes += [
            node("MatMul", [w, value] if weight_first else [value, w], f"product{index}"),
            node("Add", f"product{index} {b}", f"sum{index}"),
            node("Relu", f"sum{index}", value := f"relu{index}"),
        ]
    inputs = {"x": list(shape)} | {name: list(array.shape) for name, array in weights.items()}
    proto = model(nodes[:-1], inputs, "sum3", weights, opset=8)
    proto.ir_version = 3
    return proto, feeds(shape)


@case
def acas_with_batch():
    start = [node("Sub", "x mean", "centred"), node("Flatten", "centred", "flat", axis=1)]
    return _verification_network((1, 1, 1, 5), start)


@case
def acas_without_batch():
    return _verification_network((5,), [node("Sub", "x mean", "flat")])


@case
def acas_with_weights_first():
    return _verification_network((5,), [node("Sub", "x mean", "flat")], weight_first=True)


AWKWARD_NAMES = [
    *("class", "a.b", "a_b", "a/b", "A_B", "0", "self", "Self", "fn", "type", "None", "_", "__x"),
    *("x", "x2", "F", "torch", "tynx", "nn", "Model", "load", "device", "forward", "training"),
    *("relu", "linear", "visitor", "mapper", "other", "indices", "mask", "batch", "float", "Param"),
    *('"""\nraise SystemExit("ran")\n"""', "'); exit(3) #", "*/ } compile_error!(); /*", "\\"),
    *("模型", "ﬁ", "fi", "<<0:0>>", "{lib}", "device=device", "long" * 60),
]


@case
def awkward_inputs():
    nodes = [node("Sum", AWKWARD_NAMES[1:], "total"), node("Relu", "total", "active")]
    nodes += [node("Shape", "active", "size"), node("ConstantOfShape", "size", ["a\n'b\""])]
    inputs = {name: ['n"\n#', "class"] for name in AWKWARD_NAMES}
    proto = model(nodes, inputs, {"active": None, "a\n'b\"": None})
    return proto, [{name: normal(2, 3, seed=i) for i, name in enumerate(AWKWARD_NAMES)}]


@case
def awkward_weights():
    nodes, weights, value = [], {}, "in put"
    for index, name in enumerate(AWKWARD_NAMES):
        weights[name] = normal(3, seed=index)
        weights[f"{name}.weight"] = normal(3, 3, seed=index) / 2
        nodes += [
            node("Mul", [value, name], [f"scaled {index}"], name=name),
            node("MatMul", [f"scaled {index}", f"{name}.weight"], [f"mixed {index}"]),
            node("Sigmoid", [f"mixed {index}"], [value := f"out {index}"]),
        ]
    # Every value is an output, since the sigmoids soon forget the first weights.
    nodes.append(node("Concat", [f"out {i}" for i in range(len(AWKWARD_NAMES))], "y", axis=1))
    return model(nodes, {"in put": ["batch", 3]}, "y", weights), [{"in put": normal(2, 3)}]


@case
def odd_ends():
    """Outputs that are an input, a weight, a constant or a scalar; shared weights; a bool table."""
    nodes = [
        node("MatMul", "x w", "a"),
        node("MatMul", "a w", "b"),
        node("Gemm", "b w", "c", transB=1),
        node("Where", "table c x", "d"),
        node("ReduceSum", "d", "total", keepdims=0),
        node("Identity", "x", "same"),
        node("Identity", "w", "weight"),
        node("Neg", "number", "constant"),
        node("Loop", ["trips", "", "x"], "looped", body=_squashing()),
    ]
    weights = {"w": normal(4, 4), "table": np.array([True, False, True, True])}
    weights |= {"number": np.float32(2.5), "trips": np.int64(3)}
    inputs = {"x": ["batch", 4], "unused": ("int32", [2])}
    proto = model(nodes, inputs, "total same weight constant looped", weights)
    return proto, [{"x": normal(n, 4), "unused": np.int32([1, 2])} for n in (1, 3)]


def _squashing():
    nodes = [node("Identity", "going", "still"), node("Sigmoid", "state", "next")]
    inputs = {"i": ("int64", []), "going": ("bool", []), "state": None}
    return model(nodes, inputs, {"still": ("bool", []), "next": None}).graph


@case
def same_padding_and_resize():
    nodes = [
        node("Conv", "x w", "a", auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Resize", ["a", "", "scales"], "b", mode="nearest"),
        node("InstanceNormalization", "b gain offset", "c"),
        node("Slice", "c start end axes steps", "y"),
    ]
    weights = {"w": normal(3, 2, 3, 3), "scales": np.float32([1, 1, 2, 2])}
    weights |= {"gain": normal(3), "offset": normal(3, seed=1), "axes": ints(2, 3)}
    weights |= {"start": ints(1, -2), "end": ints(-1, -100), "steps": ints(2, -1)}
    proto = model(nodes, {"x": [None, 2, None, None]}, "y", weights)
    return proto, feeds((1, 2, 7, 8), (2, 2, 10, 5))


@case
def recurrent():
    layers = {
        "lstm": ("LSTM", 4, {"direction": "bidirectional"}),
        "gru": ("GRU", 3, {"linear_before_reset": 1}),
        "old_gru": ("GRU", 3, {"direction": "reverse"}),
        "rnn": ("RNN", 1, {}),
        "relu_rnn": ("RNN", 1, {"activations": ["Relu"]}),
    }
    nodes, weights, outputs = [], {}, []
    for seed, (name, (kind, gates, attributes)) in enumerate(layers.items()):
        shape = (2 if name == "lstm" else 1, 4 * gates)
        own = {"W": (*shape, 3), "R": (*shape, 4), "B": (shape[0], 2 * shape[1])}
        own = {f"{name}.{key}": normal(*sizes, seed=seed) / 2 for key, sizes in own.items()}
        results = [f"{name}_{end}" for end in ("yhc" if name == "lstm" else "yh")]
        nodes.append(node(kind, ["x", *own], results, hidden_size=4, **attributes))
        weights, outputs = weights | own, outputs + results
    proto = model(nodes, {"x": ["length", "batch", 3]}, " ".join(outputs), weights)
    return proto, feeds((1, 1, 3), (2, 2, 3), (7, 3, 3))
