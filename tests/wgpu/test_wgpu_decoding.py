"""Language models: a token is one submission, which writes the cache in place and samples."""

import numpy as np
import pytest

import tynx
from support.decoders import Loop, oracle
from support.tiny_language_models import HEAD, genai_folder
from tynx.extend.graph import Staged
from tynx.extend.primitives import PRIMITIVES
from tynx_backend_wgpu import tynx_backend
from tynx_backend_wgpu._executable import Executable
from tynx_backend_wgpu._schedule import Schedule

PROMPT = [5, 17, 200, 9]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return genai_folder(tmp_path_factory.mktemp("decoder"), packed=True)


def generate(folder, backend, count=12, **options):
    model = tynx.onnx.LanguageModel(folder, backend=backend)
    return model.generate(PROMPT, count, stop_tokens=(), **options)


def test_later_tokens_are_onnx_runtimes_and_each_is_one_submission(folder, monkeypatch):
    stream, device = generate(folder, "wgpu", 20), tynx_backend(None).device
    tokens = [next(stream) for _ in range(10)]
    monkeypatch.delattr(Executable, "plan")
    monkeypatch.delattr(Executable, "_node_by_node")
    before = device.submissions()
    tokens += stream
    assert device.submissions() - before == 10
    assert tokens == Loop(oracle(folder / "model.onnx"), lambda name: HEAD).greedy(PROMPT, 20)


def test_a_token_copies_no_cache(folder, monkeypatch):
    stream, names, run = generate(folder, "wgpu"), [], Schedule.run
    for _ in range(5):
        next(stream)
    monkeypatch.setattr(
        Schedule, "run", lambda *a: names.extend(x[0] for x in a[0]._steps) or run(*a)
    )
    next(stream)
    layers = sum(name.startswith("causal_attention") for name in names)
    assert names.count("scatter in place") == 2 * layers > 0


def test_a_product_of_few_rows_applies_the_rms_norm_before_it():
    random = np.random.default_rng(0)
    codes, scales = random.integers(256, size=(40, 2, 16), dtype="u1"), random.random((40, 2), "f4")
    arrays = [*random.standard_normal((2, 3, 64), "f4"), random.random(64, "f4"), codes, scales]

    @tynx.compile(fullgraph=True)
    def layer(x, skip, gains, *weight):
        normed = PRIMITIVES["rms_norm"](x + skip, gains, eps=0.1)
        return PRIMITIVES["matmul_blocks"](normed, *weight, bits=4, rounds=False)

    total = arrays[0].astype(float) + arrays[1]
    normed = total / np.sqrt(np.square(total).mean(1, keepdims=True) + 0.1) * arrays[2]
    weight = (np.stack([codes & 15, codes >> 4], 3) - 8.0) * scales[..., None, None]
    inputs = [tynx.from_numpy(x).to("wgpu") for x in arrays]
    np.testing.assert_allclose(layer(*inputs).numpy(), normed @ weight.reshape(40, 64).T, atol=1e-4)
    assert len(tynx.profiler.profile(layer, *inputs, repeat=1).steps) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"temperature": 1.3},
        {"temperature": 2, "top_k": 7},
        {"temperature": 2, "top_p": 0.6},
        {"temperature": 3, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_the_device_samples_as_the_host_does(folder, options):
    tokens, expected = (list(generate(folder, on, seed=3, **options)) for on in ("wgpu", "flex"))
    assert tokens == expected
    assert len(set(tokens)) > 2


def test_generations_that_share_a_prompt_do_not_share_their_writes(folder):
    def in_turns(backend):
        model = tynx.onnx.LanguageModel(folder, backend=backend)
        first = model.generate(PROMPT, 10, stop_tokens=())
        begun = [next(first) for _ in range(4)]
        second = model.generate([*PROMPT, begun[0], 33], 6, stop_tokens=())
        return begun, list(zip(first, second, strict=True))

    assert in_turns("wgpu") == in_turns("flex")


def test_a_write_in_place_is_seen_by_no_copy_and_a_failed_one_changes_nothing():
    def write(place, table, cache):
        return [table[place].sum(), cache.scatter(0, place[:, None].expand(1, 3), table[:1])]

    def at(place):
        return [tynx.tensor([place], device="wgpu"), table]

    step, table = Staged(write), tynx.ones(4, 3, device="wgpu")
    cache = tynx.from_numpy(np.zeros((6, 3), np.float32)).to("wgpu")
    with tynx.no_grad():
        step.update(at(0), [cache])
        step.update(at(1), [cache])
        kept = cache.clone()
        step.update(at(2), [cache])
        # The cache has this row, and the table doesn't.
        with pytest.raises(IndexError, match="5"):
            step.update(at(5), [cache])
    assert kept[:, 0].tolist() == [1, 1, 0, 0, 0, 0]
    assert cache[:, 0].tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.filterwarnings("ignore:some weights")
def test_lora_beside_4_bit_weights_has_the_cpus_gradients(folder):
    def gradients(backend):
        model = tynx.onnx.LanguageModel(folder, trainable="auto", backend=backend)
        tynx.lora.add(model, "*", rank=2)
        trained = [x for x in model.parameters() if x.requires_grad]
        with tynx.no_grad():
            for x in trained:
                x.copy_(tynx.arange(x.numel()).float().sin().reshape(x.shape).to(backend) / 9)
        ids = tynx.arange(3, 27).reshape(2, 12).to(backend)
        tynx.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        return [x.grad.numpy() for x in trained]

    for got, expected in zip(gradients("wgpu"), gradients("flex"), strict=True):
        assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)
