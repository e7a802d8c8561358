"""The `burn` target. Everything is built by one Cargo project at a time, on one copy of Burn."""

import ast
import subprocess
import sys

import numpy as np
import pytest

import tynx
from support.burn_crates import ROOT, cargo, pin_dependencies, run_crates, with_ranks_of
from support.conversion_cases import CASES, for_some_sizes
from support.converted import assert_same
from support.small_models import normal, ort_run

EXAMPLE = ROOT / "examples/burn-build"


def policy():
    return str(EXAMPLE / "policy.onnx"), [{"input": normal(batch, 16)} for batch in (1, 5)]


MODELS = {"policy": policy, "for_some_sizes": for_some_sizes, **CASES}

pytestmark = pytest.mark.filterwarnings("ignore:the converted model refuses some sizes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("crates")


@pytest.fixture(scope="module")
def results(folder):
    """For each model, Burn's results beside ONNX Runtime's. Any compiler warning fails."""
    jobs, answers = [], []
    for name, make in MODELS.items():
        source, feeds = make()
        tynx.onnx.convert(source, "burn", folder / name)
        for feed in feeds:
            answers.append((name, ort_run(source, feed)))
            jobs.append((folder / name, list(feed.values()), len(answers[-1][1])))
    pairs = list(zip(run_crates(jobs, folder / "runner"), answers, strict=True))
    return {name: [(got, y) for got, (key, y) in pairs if key == name] for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime_at_every_size(name, results):
    assert results[name]
    for got, expected in results[name]:
        assert_same(with_ranks_of(got, expected), expected, atol=1e-4)


def test_the_crates_are_formatted_and_no_std(results, folder):
    libraries = [folder / name / "src/lib.rs" for name in MODELS]
    subprocess.run(["rustfmt", "--edition", "2024", "--check", *libraries], check=True)
    assert all("#![no_std]" in path.read_text() for path in libraries)
    pin_dependencies(folder / "policy")
    features = cargo("tree", "-e", "features", "-i", "burn", cwd=folder / "policy").stdout
    assert 'burn feature "flex"' in features and 'burn feature "std"' not in features


def test_the_example_passes_the_linters():
    cargo("fmt", "--check", cwd=EXAMPLE)
    cargo("clippy", "--locked", cwd=EXAMPLE, PYTHON=sys.executable)


def test_the_example_converts_in_its_build_script():
    printed = cargo("run", "--locked", cwd=EXAMPLE, PYTHON=sys.executable).stdout
    observation = np.arange(16, dtype=np.float32)[None] / 16
    expected = ort_run(str(EXAMPLE / "policy.onnx"), {"input": observation})
    assert_same([np.float32([ast.literal_eval(printed)])], expected)
