"""The module that the entry point names. It adds `tynx snake`."""

import argparse
from typing import Any

import tynx
from tynx.backend import hookimpl
from tynx_addon_example.primitive import snake


@hookimpl
def tynx_commands(commands: Any) -> None:
    parser = commands.add_parser("snake", help="print the Snake activation and its slope")
    parser.add_argument("points", nargs="+", type=float, metavar="X")
    parser.add_argument("--alpha", type=float, default=1.0, help="the frequency (default 1)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    x = tynx.tensor(arguments.points, requires_grad=True)
    y = snake(x, tynx.tensor(arguments.alpha))
    (slope,) = tynx.autograd.grad(y.sum(), x)
    for row in tynx.stack([x, y, slope], 1).tolist():
        print("x {:g}  snake {:.4f}  slope {:.4f}".format(*row))
