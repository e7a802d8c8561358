"""Running converted Python models, and ONNX's node tests as input for the converter."""

import importlib
import os
import pickle
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

import tynx


def import_model(folder):
    path = Path(folder, "model.py")
    module = types.ModuleType("model")
    module.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def to_tensor(target, array):
    lib, array = importlib.import_module(target), np.array(array)
    if array.dtype.name == "bfloat16":
        return lib.from_numpy(array.astype(np.float32)).bfloat16()
    return lib.from_numpy(array)


def to_arrays(result):
    def convert(tensor):
        if str(tensor.dtype).endswith("bfloat16"):
            bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
            return tensor.detach().float().numpy().astype(bfloat16)
        return tensor.detach().numpy()

    return [convert(tensor) for tensor in (result if isinstance(result, tuple) else [result])]


def run(target, model, arrays):
    return to_arrays(model(*(to_tensor(target, array) for array in arrays)))


def converted(target, source, folder, **options):
    tynx.onnx.convert(source, target, folder, **options)
    return import_model(folder).load()


def assert_same(got, expected, rtol=1e-4, atol=1e-5):
    """Shapes and dtypes must be equal, and so must values that aren't floats."""
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            # ONNX's own runner allows bfloat16 two units in the last place.
            relative = max(rtol, 2**-6) if ours.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), relative, atol)


class NodeCase(NamedTuple):
    name: str
    model: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float

    @property
    def is_random(self):
        nodes = onnx.load_from_string(self.model).graph.node
        is_dropping = "training_dropout" in self.name and "zero_ratio" not in self.name
        return is_dropping or any(
            node.op_type.startswith(("Random", "Bernoulli")) for node in nodes
        )

    def with_constant_settings(self):
        """The case with its small inputs as initializers, as real files have their settings."""
        model, kept = onnx.load_from_string(self.model), []
        for index, (info, array) in enumerate(
            zip(list(model.graph.input), self.inputs, strict=True)
        ):
            is_small = isinstance(array, np.ndarray) and array.size <= 10 and array.ndim <= 1
            if is_small and array.dtype.kind in "biuf" and (index or array.dtype.kind != "f"):
                model.graph.initializer.append(numpy_helper.from_array(array, info.name))
                model.graph.input.remove(info)
            else:
                kept.append(array)
        return self._replace(model=model.SerializeToString(), inputs=kept)


def node_cases():
    """Every node test of the installed onnx. Making them is slow, so they are cached."""
    cache = Path(os.environ.get("TYNX_CACHE", "~/.cache/tynx")).expanduser()
    path = cache / f"conversion-cases-{onnx.__version__}.pickle"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        staged = path.with_suffix(f".{os.getpid()}")
        staged.write_bytes(pickle.dumps([tuple(case) for case in _collect()]))
        staged.replace(path)
    return [NodeCase(*fields) for fields in pickle.loads(path.read_bytes())]


def _collect():
    from onnx.backend.test.case.node import collect_testcases

    def plain(value):
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return np.asarray(value) if isinstance(value, np.generic | int | float) else value

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    for case in cases:
        inputs, outputs = ([plain(value) for value in part] for part in case.data_sets[0])
        yield NodeCase(
            case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol
        )


def try_case(target, case, folder):
    """One of passed, inexact, random and refused. A wrong answer, or any other error, raises."""
    try:
        model = converted(target, case.model, folder)
    except (tynx.onnx.ConversionError, tynx.onnx.UnsupportedOperatorError):
        assert not Path(folder).exists()
        return "refused"
    results = [run(target, model, case.inputs)]
    if target == "torch" and case.inputs and not case.is_random:
        results.append(_under_vmap(model, case.inputs))
    return max((judge(case, got) for got in results), key="inexact".__eq__)


def judge(case, got):
    """A result outside the test's tolerance is inexact if it differs from Session's by rounding."""
    if case.is_random:
        assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in case.outputs]
        return "random"
    try:
        assert_same(got, case.outputs, case.rtol, case.atol)
    except AssertionError:
        session = tynx.Session(case.model)
        answers = session.run(None, dict(zip(session.inputs, case.inputs, strict=True)))
        for ours, answer in zip(got, answers, strict=True):
            scale = max(1, np.abs(answer).max()) if answer.dtype.kind == "f" else 0
            assert_same([ours], [answer], 0, scale and 4 * scale * np.finfo(answer.dtype).eps)
        return "inexact"
    return "passed"


def _under_vmap(model, arrays):
    import torch

    pairs = [to_tensor("torch", np.stack([array, array])) for array in arrays]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return [
            rows[1, ...] for rows in to_arrays(torch.vmap(model, randomness="different")(*pairs))
        ]


def model_inputs(session, batch):
    """Random inputs for a benchmark model. Text gets another length with each batch size."""
    random, feed = np.random.default_rng(batch), {}
    for info in session.get_inputs():
        shape = [batch, *(n if isinstance(n, int) else 5 + 4 * batch for n in info.shape[1:])]
        if info.type == "tensor(float)":
            feed[info.name] = random.standard_normal(shape, np.float32)
        else:
            feed[info.name] = random.integers(20000 if info.name == "input_ids" else 2, size=shape)
        if info.name == "attention_mask":
            feed[info.name][:, 0] = 1
    return feed


def relative_error(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
