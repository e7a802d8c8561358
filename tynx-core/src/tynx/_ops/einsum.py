"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tynx._dim import same
from tynx._engine.composites import composite
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.diagonals import diagonal
from tynx._ops.promotion import promoted
from tynx._primitives.matmul import matmul
from tynx._primitives.movement import expand, permute, reshape
from tynx._primitives.reduction import sum_

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    """A tensor with a label for each axis. An ellipsis's axes are numbered from its end."""

    tensor: Tensor
    labels: list[str]

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return permute(self.tensor, axes=tuple(map(self.labels.index, labels)))

    def summed(self, needed: Collection[str]) -> _Factor:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        total = sum_(self.tensor, axes=axes, keepdims=False) if axes else self.tensor
        return _Factor(total, [label for label in self.labels if label in needed])


def _parsed(term: str) -> tuple[str, bool, str]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"einsum: expected letters and at most one ... in a term, got {term!r}")
    return match[1], bool(match[2]), match[3]


def _labelled(term: str, x: Tensor) -> _Factor:
    before, ellipsis, after = _parsed(term)
    spare = x.ndim - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise ShapeError(f"einsum: expected a tensor that fits {term!r}, got shape {x.shape}")
    labels = [*before, *map(str, range(spare, 0, -1)), *after]
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                raise ShapeError(f"einsum: expected one size for {label!r}, got shape {x.shape}")
            x = diagonal(x, 0, first, second)
            del labels[second], labels[first]
            labels.append(label)
    return _Factor(x, labels)


def _contracted(a: _Factor, b: _Factor, needed: set[str]) -> _Factor:
    a, b = a.summed(needed | set(b.labels)), b.summed(needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    sizes = b.sizes() | a.sizes()
    for label in shared:
        if sizes[label] != (other := b.sizes()[label]):
            if sizes[label] != 1 and other != 1:
                raise ShapeError(
                    f"einsum: expected one size for {label!r}, got {sizes[label]} and {other}"
                )
            sizes[label] = sizes[label] * other

    def matrices(factor: _Factor, first: list[str], second: list[str]) -> Tensor:
        x = factor.arranged(batch + first + second)
        shape = x.shape[: len(batch)] + tuple(sizes[label] for label in first + second)
        x = x if same(x.shape, shape) else expand(x, shape=shape)
        merged = (math.prod(sizes[label] for label in group) for group in (first, second))
        return reshape(x, shape=(*x.shape[: len(batch)], *merged))

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    labels = batch + rows + columns
    product = matmul(left, right) if inner else left * right
    return _Factor(reshape(product, shape=tuple(sizes[label] for label in labels)), labels)


@composite
def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sum products of elements, as an equation such as "bij,bjk->bik" says, from left to right."""
    tensors = [x for each in operands for x in ([each] if isinstance(each, Tensor) else each)]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise ValueError(
            f"einsum: expected {len(terms)} tensors for {equation!r}, got {len(tensors)}"
        )
    factors = list(map(_labelled, terms, promoted(*tensors)))
    known = {label for factor in factors for label in factor.labels}
    if not arrow:
        output = "..." + "".join(sorted(x for x in known if x.isalpha() and inputs.count(x) == 1))
    before, ellipsis, after = _parsed(output)
    spare = sum(label.isdigit() for label in known) if ellipsis else 0
    wanted = [*before, *map(str, range(spare, 0, -1)), *after]
    if len(set(wanted)) != len(wanted) or not known.issuperset(wanted):
        raise ValueError(f"einsum: expected distinct input labels in the output, got {output!r}")
    result, *others = factors
    for index, factor in enumerate(others):
        later = {label for other in others[index + 1 :] for label in other.labels}
        result = _contracted(result, factor, later.union(wanted))
    return result.summed(wanted).arranged(wanted)
