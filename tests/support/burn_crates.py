"""Builds converted crates into one program, and runs it on arrays.

Everything shares `$CARGO_TARGET_DIR`, or a folder in `$TYNX_CACHE`, so Burn is compiled once.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parents[2]
LOCK = ROOT / "examples/burn-build/Cargo.lock"

_MAIN = """\
#![deny(warnings)]

use burn::prelude::*;
use burn::tensor::{{BoolStore, DType, kind::Basic}};

{modules}

#[allow(dead_code)]
fn read<const D: usize, K: Basic>(path: &str, shape: [usize; D], dtype: DType) -> Tensor<D, K> {{
    let data = TensorData::from_bytes_vec(std::fs::read(path).unwrap(), shape, dtype);
    Tensor::from_data(data, (&Device::flex(), dtype))
}}

fn write<const D: usize, K: Basic>(path: &str, tensor: Tensor<D, K>) {{
    let header = format!("{{:?}}\\n{{:?}}\\n", tensor.dtype(), tensor.dims());
    std::fs::write(path, [header.as_bytes(), tensor.into_data().as_bytes()].concat()).unwrap();
}}

fn main() {{
    let _ = BoolStore::Native;
{calls}
}}
"""


def cargo(*arguments, cwd, **environment):
    cache = Path(os.environ.get("TYNX_CACHE", "~/.cache/tynx")).expanduser()
    defaults = {
        "CARGO_TARGET_DIR": str(cache / "target-converted"),
        "CARGO_PROFILE_DEV_DEBUG": "false",
        "CARGO_INCREMENTAL": "0",
    }
    done = subprocess.run(
        ["cargo", *arguments],
        cwd=cwd,
        env=defaults | os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-20000:]
    assert not re.search("^warning", done.stderr, re.MULTILINE), done.stderr[-20000:]
    return done


def pin_dependencies(crate):
    """Give a crate the example's versions, which have been tried and are compiled already."""
    shutil.copyfile(LOCK, Path(crate, "Cargo.lock"))


def _variant(dtype):
    if dtype.kind == "b":
        return "Bool(BoolStore::Native)"
    return "BF16" if dtype.name == "bfloat16" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"


def _read_result(path):
    variant, shape, data = path.read_bytes().split(b"\n", 2)
    name = variant.decode()
    if name == "BF16":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    else:
        dtype = bool if name.startswith("Bool") else f"{name[0].lower()}{int(name[1:]) // 8}"
    return np.frombuffer(data, dtype).reshape([int(n) for n in re.findall(rb"\d+", shape)])


def run_crates(jobs, folder, *, as_modules=False, release=False):
    """Each job is a crate's folder, its input arrays and its number of outputs.

    Return each job's outputs, or the message of its panic. `as_modules` compiles the crates' model
    files as parts of the program, which is much quicker for many.
    """
    folder = Path(folder)
    (folder / "src").mkdir(parents=True, exist_ok=True)
    crates = {crate: f"model{i}" for i, crate in enumerate(dict.fromkeys(job[0] for job in jobs))}
    calls = []
    for index, (crate, inputs, count) in enumerate(jobs):
        arguments = []
        for position, array in enumerate(inputs):
            (folder / f"{index}.in{position}").write_bytes(array.tobytes())
            shape, dtype = list(array.shape) or [1], _variant(array.dtype)
            arguments.append(f'read("{index}.in{position}", {shape}, DType::{dtype})')
        parts = [f"y.{position}" for position in range(count)] if count > 1 else ["y"]
        model = f"{crates[crate]}::load(&Device::flex())"
        calls += [
            f'    eprintln!("job {index}");',
            "    let _ = std::panic::catch_unwind(|| {",
            f"        let y = {model}.forward({', '.join(arguments)});",
            *(f'        write("{index}.out{i}", {part});' for i, part in enumerate(parts)),
            "    });",
        ]
    modules, dependencies = (
        [],
        ['burn = { version = "=0.22.1", default-features = false, features = ["flex"] }'],
    )
    for crate, name in crates.items():
        if as_modules:
            modules.append(f'#[path = "{Path(crate, "src/model.rs")}"]\nmod {name};')
        else:
            package = re.search('name = "(.*)"', Path(crate, "Cargo.toml").read_text())[1]
            dependencies.append(f'{name} = {{ package = "{package}", path = "{crate}" }}')
    package = '[package]\nname = "runner"\nversion = "0.1.0"\nedition = "2024"\n'
    (folder / "Cargo.toml").write_text("\n".join([package, "[dependencies]", *dependencies, ""]))
    (folder / "src/main.rs").write_text(
        _MAIN.format(modules="\n".join(modules), calls="\n".join(calls))
    )
    pin_dependencies(folder)

    log = cargo("run", *["--release"] * release, cwd=folder).stderr
    messages = re.split(r"^job \d+$", log, flags=re.MULTILINE)[1:]
    return [
        message.strip() or [_read_result(folder / f"{index}.out{i}") for i in range(count)]
        for index, ((_, _, count), message) in enumerate(zip(jobs, messages, strict=True))
    ]


def with_ranks_of(got, expected):
    """Burn holds a 0-d tensor with the shape [1]."""
    assert not isinstance(got, str), got
    pairs = zip(got, expected, strict=True)
    return [x.reshape(()) if x.shape == (1,) and not y.shape else x for x, y in pairs]
