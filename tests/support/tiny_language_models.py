"""Tiny random decoders, in the forms that GenAI's builder and Optimum write."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH, HEADS, SHARED, HEAD, LAYERS, CONTEXT = 259, 64, 4, 2, 16, 2, 96
START, END = 257, 258
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


class _Graph:
    """Weights follow from their names, so that every form of the model has the same ones."""

    def __init__(self, weights, prefix="", packed=False):
        self.nodes, self.weights, self.prefix, self.packed = [], weights, prefix, packed

    def __call__(self, op_type, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(np.array(x)) for x in inputs]
        outputs = outputs or [f"{self.prefix}v{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs[0]

    def constant(self, array, name=None):
        name = name or f"c{len(self.weights)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights[name] = numpy_helper.from_array(array, name)
        return name

    def random(self, name, *shape):
        return np.random.default_rng(list(name.encode())).normal(size=shape)

    def linear(self, x, name, inputs, size, **naming):
        weight = self.random(name, inputs, size) / inputs**0.5
        if not self.packed:
            return self("MatMul", x, self.constant(weight, f"{name}.weight"), **naming)
        blocks = weight.T.reshape(size, -1, 32)
        scales = np.abs(blocks).max(2) / 7
        codes = (np.round(blocks / scales[..., None]) + 8).astype(np.uint8)
        stored = (
            self.constant(codes[..., ::2] | codes[..., 1::2] << 4, f"{name}.weight_Q4"),
            self.constant(scales, f"{name}.weight_scales"),
        )
        sizes = {"K": inputs, "N": size, "bits": 4, "block_size": 32}
        return self("MatMulNBits", x, *stored, domain="com.microsoft", **sizes, **naming)

    def norm(self, x, name):
        scale = self.constant(1 + self.random(name, WIDTH) / 10, f"{name}.weight")
        return self("LayerNormalization", x, scale)

    def decoder(self, x, attend):
        for layer in range(LAYERS):
            name = f"model.layers.{layer}"
            attended = attend(self.norm(x, f"{name}.norm1"), name, layer)
            x = self("Add", x, self.linear(attended, f"{name}.o_proj", WIDTH, WIDTH))
            up = self("Relu", self.linear(self.norm(x, f"{name}.norm2"), f"{name}.up", WIDTH, 128))
            x = self("Add", x, self.linear(up, f"{name}.down", 128, WIDTH))
        self.linear(
            self.norm(x, "norm"), "lm_head", WIDTH, VOCABULARY, outputs=[f"{self.prefix}logits"]
        )


def _declared(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def _cache(stem, shape):
    return [
        _declared(f"{stem}.{n}.{part}", shape) for n in range(LAYERS) for part in ("key", "value")
    ]


def _integers(name, length="sequence_length"):
    return _declared(name, ["batch_size", length], TensorProto.INT64)


def _save(path, nodes, inputs, outputs, weights):
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, list(weights.values()))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def _logits(prefix=""):
    return _declared(f"{prefix}logits", ["batch_size", "sequence_length", VOCABULARY])


def genai_folder(folder, packed=False):
    g = _Graph({}, packed=packed)
    last = g("Sub", g("ReduceSum", "attention_mask", [1], keepdims=0), [1])
    total = g("Gather", g("Shape", "attention_mask"), 1)
    lengths = [g("Cast", x, to=TensorProto.INT32) for x in (last, total)]
    angles = np.arange(CONTEXT)[:, None] / 100 ** (np.arange(HEAD // 2) / 8)
    tables = g.constant(np.cos(angles), "cos_cache"), g.constant(np.sin(angles), "sin_cache")

    def attend(x, name, layer):
        qkv = g.linear(x, f"{name}.qkv_proj", WIDTH, (HEADS + 2 * SHARED) * HEAD)
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        outputs = [f"attended{layer}", f"present.{layer}.key", f"present.{layer}.value"]
        heads = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
        inputs = qkv, "", "", *pasts, *lengths, *tables
        return g("GroupQueryAttention", *inputs, outputs=outputs, domain="com.microsoft", **heads)

    if packed:
        table = g.constant(g.random("embedding", VOCABULARY, WIDTH), "embedding")
    else:
        table = g("Transpose", "lm_head.weight", perm=[1, 0])
    g.decoder(g("Gather", table, "input_ids"), attend)
    inputs = [_integers("input_ids"), _integers("attention_mask", "total_sequence_length")]
    inputs += _cache(
        "past_key_values", ["batch_size", SHARED, "past_sequence_length", "kv_cache_dim"]
    )
    outputs = _cache("present", ["batch_size", SHARED, "total_sequence_length", "kv_cache_dim"])
    _save(folder / "model.onnx", g.nodes, inputs, [_logits(), *outputs], g.weights)
    decoder = {"filename": "model.onnx", "head_size": HEAD}
    settings = {"context_length": CONTEXT, "eos_token_id": END, "decoder": decoder}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    return folder


def _plain_decoder(g, has_past, has_positions, one_token=False):
    """Attention in standard operators. Traced on `one_token`, it has no causal mask."""
    count, total = (g("Gather", g("Shape", name), 1) for name in ("input_ids", "attention_mask"))
    places = g("Range", g("Sub", total, count), total, 1)
    seen = g("Cast", g("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
    if not one_token:
        seen = g(
            "And", seen, g("LessOrEqual", g("Range", 0, total, 1), g("Unsqueeze", places, [1]))
        )

    def attend(x, name, layer):
        q, k, v = (
            g(
                "Transpose",
                g("Reshape", g.linear(x, f"{name}.{part}_proj", WIDTH, WIDTH), [0, 0, HEADS, HEAD]),
                perm=[0, 2, 1, 3],
            )
            for part in "qkv"
        )
        k, v = (
            g(
                "Concat",
                *[f"past_key_values.{layer}.{part}"] * has_past,
                new,
                axis=2,
                outputs=[f"{g.prefix}present.{layer}.{part}"],
            )
            for part, new in (("key", k), ("value", v))
        )
        scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), 0.25)
        mixed = g("MatMul", g("Softmax", g("Where", seen, scores, -1e9)), v)
        return g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])

    words = g.constant(g.random("words", VOCABULARY, WIDTH), "words")
    positions = g.constant(g.random("positions", CONTEXT, WIDTH), "positions")
    at = "position_ids" if has_positions else places
    g.decoder(g("Add", g("Gather", words, "input_ids"), g("Gather", positions, at)), attend)


OPTIMUM_FORMS = ("with positions", "without positions", "merged", "two files", "no cache")


def optimum_folder(folder, form):
    """Every form computes the same logits."""
    has_positions = form != "without positions"
    plain = [_integers("input_ids"), _integers("attention_mask", "past_sequence_length + 1")]
    plain += [_integers("position_ids")] * has_positions
    pasts = _cache("past_key_values", ["batch_size", HEADS, "past_sequence_length", HEAD])

    def results(prefix=""):
        return [_logits(prefix), *_cache(f"{prefix}present", ["batch_size", HEADS, "total", HEAD])]

    def write(name, has_past, outputs, one_token=False):
        g = _Graph({})
        _plain_decoder(g, has_past, has_positions, one_token)
        _save(folder / name, g.nodes, plain + pasts * has_past, outputs, g.weights)

    if form == "merged":
        weights, branches = {}, {}
        for name, has_past in (("then_branch", True), ("else_branch", False)):
            g = _Graph(weights, name)
            _plain_decoder(g, has_past, True, one_token=has_past)
            branches[name] = helper.make_graph(g.nodes, name, [], results(name))
        node = helper.make_node("If", ["use_cache_branch"], [x.name for x in results()], **branches)
        inputs = [*plain, *pasts, _declared("use_cache_branch", [1], TensorProto.BOOL)]
        _save(folder / "onnx" / "decoder_model_merged.onnx", [node], inputs, results(), weights)
    elif form == "two files":
        write("decoder_model.onnx", False, results())
        write("decoder_with_past_model.onnx", True, results(), one_token=True)
    else:
        write("model.onnx", form != "no cache", results()[: 1 if form == "no cache" else None])
    (folder / "config.json").write_text(json.dumps({"n_positions": CONTEXT, "eos_token_id": END}))
    return folder


def add_tokenizer(folder, template=TEMPLATE):
    """One token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
