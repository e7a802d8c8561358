"""Puts ONNX's node tests through a Python target: `count_node_tests.py tynx|torch [WORD …]`.

A test that is refused as it stands is tried again with its settings as constants. The exit status
is 1 if any converted model gave a wrong answer or failed.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.converted import node_cases, try_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("tynx", "torch"))
    parser.add_argument("words", nargs="*", help="run only the tests whose names have one")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the converted models here")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="name the refused and the inexact"
    )
    arguments = parser.parse_args()

    counts = Counter()
    cases = [c for c in node_cases() if any(word in c.name for word in arguments.words or [""])]
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            folder = Path(arguments.keep or scratch, case.name)
            try:
                outcome = try_case(arguments.target, case, folder)
                if outcome == "refused":
                    outcome = try_case(arguments.target, case.with_constant_settings(), folder)
                    outcome += " with constant settings" * (outcome == "passed")
            except Exception as error:
                outcome = "wrong"
                reason = " ".join(str(error).split())[:200]
                print(f"{case.name}: {type(error).__name__}: {reason}", flush=True)
            if outcome in ("refused", "inexact") and arguments.verbose:
                print(f"{case.name}: {outcome}")
            counts[outcome] += 1
    print(
        f"{len(cases)} tests:", ", ".join(f"{n} {outcome}" for outcome, n in counts.most_common())
    )
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
