"""Compiles converted models and compares their results.

    compare.py resnet18 minilm policy     with ONNX Runtime, at two batch sizes
    compare.py --node-tests [WORD …]      with the answers of ONNX's node tests

The exit status is 1 if a result is wrong, and a compiler warning is an error.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))

import tynx
from benchmarks import models
from support.burn_crates import run_crates, with_ranks_of
from support.converted import judge, model_inputs, node_cases, relative_error
from support.small_models import ort_session


def compare_models(names, folder, release):
    jobs, answers = [], []
    for name in names:
        tynx.onnx.convert(models.path(name), "burn", folder / name)
        session = ort_session(str(models.path(name)))
        for batch in (1, 3):
            feed = model_inputs(session, batch)
            answers.append((name, batch, session.run(None, feed)))
            jobs.append((folder / name, list(feed.values()), len(answers[-1][2])))
    errors = []
    results = run_crates(jobs, folder / "runner", release=release)
    for got, (name, batch, expected) in zip(results, answers, strict=True):
        errors.append(max(map(relative_error, with_ranks_of(got, expected), expected)))
        print(f"{name}, batch {batch}: relative error {errors[-1]:.1e}")
    return all(error < 1e-4 for error in errors)


def node_outcomes(cases, folder):
    """Each case's outcome, or what went wrong with it."""
    outcomes, kept = {}, []
    for case in cases:
        outcomes[case.name] = "refused"
        for form in (case, case.with_constant_settings()):
            try:
                tynx.onnx.convert(form.model, "burn", folder / case.name)
            except (tynx.onnx.ConversionError, tynx.onnx.UnsupportedOperatorError):
                continue
            kept.append(form)
            break
    jobs = [(folder / case.name, case.inputs, len(case.outputs)) for case in kept]
    for case, got in zip(kept, run_crates(jobs, folder / "runner", as_modules=True), strict=True):
        if isinstance(got, str) and "with overflow" in got:
            outcomes[case.name] = "stopped by a debug build's check for overflow"
            continue
        try:
            outcomes[case.name] = judge(case, with_ranks_of(got, case.outputs))
        except AssertionError as error:
            outcomes[case.name] = f"wrong: {' '.join(str(error).split())[:250]}"
    return outcomes


def compare_node_tests(words, folder):
    cases = [case for case in node_cases() if any(word in case.name for word in words or [""])]
    counts = Counter()
    for name, outcome in node_outcomes(cases, folder).items():
        counts[outcome.partition(":")[0]] += 1
        if outcome.startswith("wrong"):
            print(f"{name}: {outcome}")
    print(f"{len(cases)} tests:", ", ".join(f"{n} {key}" for key, n in counts.most_common()))
    return not counts["wrong"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--node-tests", action="store_true")
    parser.add_argument("--release", action="store_true", help="optimise, for large models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.node_tests:
            sys.exit(not compare_node_tests(options.names, Path(scratch)))
        sys.exit(not compare_models(options.names or ["policy"], Path(scratch), options.release))
