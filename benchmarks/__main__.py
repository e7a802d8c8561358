"""Measure tynx beside its peers, and print the ratios. Below 1, tynx is ahead."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import models
from benchmarks.measure import MismatchError, Row, compile_packages, measure
from benchmarks.rows import ROWS

_LAYOUT = "{:<26}{:>10}{:>7}  {}"


def _figure(value: float, row: Row) -> str:
    if "memory" in row.kind:
        return f"{value / 1e6:.0f} MB"
    scale, unit = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.3g} {unit}"


def _line(row: Row, figures: dict[str, float]) -> str:
    ours, peers = figures["tynx"], sorted(row.peers, key=figures.__getitem__)
    ratio = f"{ours / figures[peers[0]]:.2f}" if peers else ""
    listed = ", ".join(f"{peer} {_figure(figures[peer], row)}" for peer in peers)
    return _LAYOUT.format(row.name, _figure(ours, row), ratio, listed)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="names or globs, such as 'step-*'; default: all")
    parser.add_argument("--list", action="store_true", help="name the rows, and stop")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime gets")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="omit a peer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    for pattern in options.rows:
        if not any(fnmatchcase(row.name, pattern) for row in ROWS):
            parser.error(f"no row matches {pattern!r}; see --list")
    rows = [row for row in ROWS if any(fnmatchcase(row.name, p) for p in options.rows or ["*"])]
    if options.list:
        print("\n".join(row.name for row in rows))
        return 0

    for name in {name for row in rows for name in row.models}:
        models.path(name)
    compile_packages()
    print(_LAYOUT.format("row", "tynx", "ratio", "peers"))
    measured = {}
    for row in rows:
        peers = {name: setup for name, setup in row.peers.items() if name not in options.skip}
        if row.peers and not peers:
            continue
        row = replace(row, peers=peers)
        try:
            measured[row.name] = figures = measure(row, options.rounds)
            print(_line(row, figures).rstrip(), flush=True)
        except (MismatchError, RuntimeError, EOFError) as error:
            measured[row.name] = {}
            print(f"{row.name:<26}failed: {error or 'its process died'}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(measured, indent=2))
    return 0 if all(measured.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
