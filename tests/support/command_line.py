"""Runs the `tynx` command in this process."""

import contextlib
import io
from typing import NamedTuple

from tynx._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def tynx_command(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def succeeds(*words):
    outcome = tynx_command(*words)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*words):
    """The one line that a failing command prints."""
    outcome = tynx_command(*words)
    assert outcome.status in (1, 2) and not outcome.out
    (line,) = outcome.err.splitlines()
    return line
