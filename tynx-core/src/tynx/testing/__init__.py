"""The conformance kit for backends. In a test file:

    test_conformance = tynx.testing.conformance_test("mine")

or with no file at all: `TYNX_BACKEND=mine pytest --pyargs tynx.testing`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tynx import _devices
from tynx.backend import Backend

from ._checks import GROUPS, checks

__all__ = ["Report", "check_backend", "conformance_test"]


@dataclass(frozen=True)
class Report:
    """How many checks passed, and one line for each that failed."""

    passed: int
    failures: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([f"{self.passed} passed, {len(self.failures)} failed", *self.failures])


def check_backend(
    backend: Backend | str | None = None,
    only: Iterable[str] | None = None,
    *,
    decompositions: bool = True,
) -> Report:
    """Check a backend, given as an object or by name, against the specification.

    `only` lists primitives by name, "transfer" and "graphs". With `decompositions`, the optional
    primitives are also checked as core decomposes them on this backend.
    """
    if backend is None or isinstance(backend, str):
        backend = _devices.as_device(backend)._backend
    passed, failures = 0, []
    for group in GROUPS if only is None else [only] if isinstance(only, str) else only:
        for description, check in checks(backend, group, decompositions):
            try:
                check()
                passed += 1
            except Exception as error:
                kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
                failures.append(f"{description}: {kind}{error}")
    return Report(passed, tuple(failures))


def conformance_test(backend: Backend | str | None = None) -> Callable[[str], None]:
    """Make a pytest test that runs the whole kit, with one test id per primitive."""
    import pytest

    @pytest.mark.parametrize("group", GROUPS)
    def test_conformance(group: str) -> None:
        report = check_backend(backend, [group])
        if report.failures:
            pytest.fail(str(report), pytrace=False)

    return test_conformance
