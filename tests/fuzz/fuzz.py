"""Feeds damaged files to the ONNX reader and the checkpoint reader, under a memory cap.

    PYTHONPATH=tests python tests/fuzz/fuzz.py --seconds 3600 --findings FOLDER

A reader must give a result or its own error, and soon. The ONNX reader must also agree with
protobuf on every tensor that both accept. Case N is the same on every run: repeat it with
`--first N --cases 1`. If the process dies, `FOLDER/current` holds the case that killed it.
"""

import argparse
import contextlib
import hashlib
import io
import json
import random
import resource
import signal
import struct
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import tynx
from support.small_models import constant, graph, mlp, model, node, normal
from tynx._saving import objects
from tynx._saving.container import CheckpointError
from tynx_onnx import InvalidModelError, UnsupportedOperatorError
from tynx_onnx._reading.read import ModelFile

TESTS = Path(__file__).parent.parent
NUMBERS = [-1, 0, 1, 2, 3, 7, 8, 16, 22, 33, 127, 128, 4096, 2**31 - 1, 2**32, 2**40, 2**63 - 1]
WORDS = ["", "x", "y", "w", "Constant", "If", "Loop", "location", "offset", "length", "tynx.span"]
WORDS += ["0 4", "-1", "9" * 30, "weights.data", "ai.onnx", "com.microsoft", "local", "\0"]
PLAIN = [*NUMBERS, 2**70, None, True, 1.5, "", "F32", "BF16", "I64", "inf", [], {}, [[]], [0, 0]]
PLAIN += [{key: []} for key in ("tensor", "parameter", "dict", "set", "tuple", "bytes", "dtype")]
SECONDS_PER_CASE = 5


@cache
def onnx_seeds():
    rich = mlp(width=300)
    stored = rich.graph.initializer
    stored.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT, [1100], normal(1100)))
    for code in (onnx.TensorProto.INT4, onnx.TensorProto.BFLOAT16, onnx.TensorProto.BOOL):
        values = np.ones((3, 2801), helper.tensor_dtype_to_np_dtype(code))
        stored.append(numpy_helper.from_array(values, f"t{code}"))
    stored.append(helper.make_tensor("text", onnx.TensorProto.STRING, [2], [b"a", b"bc"]))
    parts = numpy_helper.from_array(normal(2), "sparse"), numpy_helper.from_array(np.int64([1, 5]))
    rich.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 4]))

    branch = graph([constant("k", normal(1100)), node("Add", "x k", "z")], {}, "z")
    nodes = [node("If", "c", "a", then_branch=branch, else_branch=branch)]
    nodes.append(node("Twice", "a", "y", domain="local"))
    body = [constant("k", normal(1100)), node("Mul", "p k", "q")]
    twice = helper.make_function(
        "local", "Twice", ["p"], ["q"], body, [helper.make_opsetid("", 18)]
    )
    nested = model(nodes, {"x": [1100], "c": ("bool", [])}, "y", None, 18, ["local"])
    nested.functions.append(twice)

    external = mlp()
    onnx.external_data_helper.set_external_data(
        external.graph.initializer[0], "weights.data", 0, 256
    )
    external.graph.initializer[0].ClearField("raw_data")
    released = onnx.load(TESTS / "released/442f15a/model.onnx")
    return [each.SerializeToString() for each in (mlp(), rich, nested, external, released)]


@cache
def checkpoint_seeds():
    stream = io.BytesIO()
    tensors = [tynx.ones(2, 3), tynx.arange(3), tynx.ones(2).bfloat16(), tynx.ones(2) > 0]
    plain = {1: (b"ab", {2, 3}, float("inf"), tynx.float16, np.ones(2), np.float32(1), None)}
    tynx.save({"tensors": tensors, "plain": plain}, stream)
    files = [path for kind in ("safetensors", "pt") for path in sorted(TESTS.glob(f"**/*.{kind}"))]
    return [
        stream.getvalue(),
        *(path.read_bytes() for path in files if path.stat().st_size < 99999),
    ]


def damaged_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 4, 12])):
        # Payloads are most of a file, and its structure is mostly near the ends.
        at = dice.randrange(min(len(data), dice.choice([60, 600, 1 << 30])) or 1)
        at = max(len(data) - 1 - at, 0) if dice.random() < 0.3 else at
        other, number = dice.randrange(len(data) or 1), dice.choice(NUMBERS)
        removed, inserted = dice.choice(
            [
                (1, dice.randbytes(1)),
                (1, bytes(byte ^ 1 << dice.randrange(8) for byte in data[at : at + 1])),
                (1, b"\xff" * dice.randrange(12) + b"\x01"),
                (8, struct.pack("<q", number)),
                (dice.randrange(40), b""),
                (0, data[other : other + dice.choice([2, 30, 6000])]),
                (len(data) * (dice.random() < 0.3), b""),
            ]
        )
        data[at : at + removed] = inserted
    return bytes(data)


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from messages(child)


def damage_a_field(proto, dice):
    """Leaves the file well formed as protobuf, so that the damage gets past the parser."""
    message = dice.choice(list(messages(proto)))
    present = [field for field, _ in message.ListFields()]
    field = dice.choice(present if present and dice.random() < 0.6 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.type == field.TYPE_BYTES:
        new = dice.randbytes(dice.choice([0, 4, 4400]))
    else:
        new = dice.choice(WORDS if field.type == field.TYPE_STRING else NUMBERS)
    with contextlib.suppress(ValueError, TypeError):  # The field cannot hold it.
        if dice.random() < 0.15:
            message.ClearField(field.name)
        elif field.message_type is not None:
            target = value.add() if hasattr(value, "add") else value
            alike = [other for other in messages(proto) if type(other) is type(target)]
            target.MergeFromString(dice.choice(alike or [target]).SerializeToString())
        elif hasattr(value, "append"):
            at = dice.randrange(len(value) + 1)
            value[at : at + 1] = [new]
        else:
            setattr(message, field.name, new)


def damaged_model(dice):
    data = dice.choice(onnx_seeds())
    if dice.random() < 0.4:
        return damaged_bytes(data, dice)
    proto = onnx.ModelProto.FromString(data)
    for _ in range(dice.choice([1, 2, 4])):
        damage_a_field(proto, dice)
    return proto.SerializeToString()


def damaged_json(item, dice):
    if isinstance(item, dict | list) and item and dice.random() < 0.9:
        key = dice.choice(list(item) if isinstance(item, dict) else range(len(item)))
        if dice.random() < 0.05:
            del item[key]
        else:
            item[key] = damaged_json(item[key], dice)
        return item
    if isinstance(item, str) and item.startswith("{"):
        return json.dumps(damaged_json(json.loads(item), dice))
    return json.loads(json.dumps(dice.choice(PLAIN)))


def resealed(data):
    """With a right checksum, or else hardly any damage would be read."""
    blank = data[:40] + b"0" * 64 + data[104:]
    return data[:40] + hashlib.sha256(blank).hexdigest().encode() + data[104:]


def damaged_checkpoint(dice):
    data = dice.choice(checkpoint_seeds())
    if data.startswith(b"PK") and dice.random() < 0.8:
        stream = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
            for name in old.namelist():
                is_hit = name.endswith(".pkl") or dice.random() < 0.05
                new.writestr(
                    name, damaged_bytes(old.read(name), dice) if is_hit else old.read(name)
                )
        return stream.getvalue()
    is_ours = b"tynx.sha256" in data[:40]
    if is_ours and dice.random() < 0.7:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        if dice.random() < 0.6:
            notes = header["__metadata__"]
            notes["tynx.structure"] = damaged_json(notes["tynx.structure"], dice)
        else:
            header = damaged_json(header, dice)
        text = json.dumps(header, separators=(",", ":")).encode()
        return resealed(len(text).to_bytes(8, "little") + text + data[end:])
    data = damaged_bytes(data, dice)
    return resealed(data) if is_ours and dice.random() < 0.8 else data


def read_model(path):
    with ModelFile(path) as file:
        try:
            whole = onnx.ModelProto.FromString(path.read_bytes())
        except DecodeError:
            raise AssertionError("it accepts what protobuf refuses") from None
        for ours, theirs in zip(file.proto.graph.initializer, whole.graph.initializer, strict=True):
            if theirs.data_location == onnx.TensorProto.EXTERNAL:
                continue
            array = file.read(ours, "t")
            expected = numpy_helper.to_array(theirs)
            if array.dtype.kind not in "Ob":
                assert (array.shape, array.tobytes()) == (expected.shape, expected.tobytes())
    tynx.onnx.Session(path)
    tynx.onnx.Model(path)


REFUSALS = (InvalidModelError, UnsupportedOperatorError, FileNotFoundError, MemoryError)
READERS = [
    ("onnx", damaged_model, read_model, REFUSALS),
    ("checkpoint", damaged_checkpoint, lambda path: objects.read(path, None), (CheckpointError,)),
]


def run_case(number, path):
    """The reader, its outcome, and for a finding the traceback."""
    name, damaged, read, refusals = READERS[number % len(READERS)]
    path.write_bytes(damaged(random.Random(number)))
    try:
        with warnings.catch_warnings(action="ignore"):
            read(path)
    except refusals:
        return name, "refused", ""
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
        return name, kind, traceback.format_exc()
    return name, "read", ""


def workplace(folder):
    (folder / "weights.data").write_bytes(bytes(256))
    return folder / "case"


class TooSlow(BaseException):
    pass


def interrupt(*_):
    raise TooSlow


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=2**62)
    parser.add_argument("--gigabytes", type=int, default=2)
    parser.add_argument("--findings", type=Path, required=True)
    options = parser.parse_args()
    options.findings.mkdir(exist_ok=True)
    resource.setrlimit(resource.RLIMIT_AS, (options.gigabytes << 30,) * 2)
    signal.signal(signal.SIGPROF, interrupt)
    counts, start = Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, (options.findings / "current").open("w") as log:
        path = workplace(Path(folder))
        for number in range(options.first, options.first + options.cases):
            if time.monotonic() - start > options.seconds:
                break
            log.seek(0)
            print(number, file=log, flush=True)
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_CASE)
            name, outcome, details = run_case(number, path)
            signal.setitimer(signal.ITIMER_PROF, 0)
            counts[name, outcome] += 1
            if details and counts[name, outcome] == 1:
                (options.findings / f"{number}.txt").write_text(details)
                print(f"case {number}: {name}: {outcome}", flush=True)
    for (name, outcome), count in sorted(counts.items()):
        print(f"{count:9} {name} {outcome}")
    usage = (
        f"{time.process_time():.0f} s of CPU, {resource.getrusage(0).ru_maxrss >> 10} MB at most"
    )
    print(f"{counts.total()} cases in {time.monotonic() - start:.0f} s, {usage}")
    return any(outcome not in ("read", "refused") for _, outcome in counts)


if __name__ == "__main__":
    raise SystemExit(main())
