"""Turns decision trees, as ONNX lists them, into the tables of the `forest` primitive.

That primitive has one test, `column >= threshold`, which a missing value fails. Its columns are
the features and their negatives, so every comparison fits it with either side for a missing value.
A test for membership of a set gets a feature of its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend.primitives import concat, forest, take, where
from tynx_onnx._ir.values import Known
from tynx_onnx._operators._binding.signature import Context

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


@dataclass(frozen=True)
class Trees:
    """A reference to a node is its index among the branches, or `~index` among the leaves."""

    roots: NDArray[Any]
    modes: NDArray[Any]
    features: NDArray[Any]
    splits: NDArray[Any]
    missing_is_true: NDArray[Any]
    children: NDArray[Any]
    """For each branch, where it leads when its test is false and when it is true."""
    sets: dict[int, tuple[float, ...]]
    """The members, for each branch of the mode MEMBER."""
    leaves: int
    votes: tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
    """Each vote's leaf, target and weight."""


class Forest:
    """The tables of some trees, for features of one dtype."""

    def __init__(self, trees: Trees, targets: int, dtype: str) -> None:
        self.trees, self.targets = len(trees.roots), targets
        if (trees.features < 0).any() or not np.isin(trees.votes[1], range(targets)).all():
            raise ValueError(f"expected features from 0 up, and targets from 0 to {targets - 1}")
        self._depth, tree_of_leaf = _explore(trees)
        self._used, columns = np.unique(trees.features, return_inverse=True)
        self._sets = self._number_sets(trees, columns, dtype)
        is_set = trees.modes >= EQ
        modes = np.where(is_set, np.where(trees.modes == NEQ, LT, GTE), trees.modes)
        splits = np.where(is_set, 0.5, trees.splits)
        # Where a missing value goes the true way, test the opposite and swap the children.
        swaps = trees.missing_is_true | (trees.modes == NEQ)
        modes = np.where(swaps, GT - modes, modes)
        negates = modes <= LT
        columns += negates * (len(self._used) + len(self._sets[0].array))
        thresholds = _least_passing(
            np.where(negates, -splits, splits), (modes == LT) | (modes == GT), dtype
        )

        # The roots come first. Then each branch has a pair of slots, with copies of its children.
        children = np.where(swaps[:, None], trees.children[:, ::-1], trees.children)
        held = np.concatenate([trees.roots, children.reshape(-1)])
        is_leaf, branch = held < 0, np.where(held < 0, -1, held)
        nodes = (
            np.append(columns, 0)[branch],
            np.where(is_leaf, np.arange(len(held)), self.trees + 2 * held),
            np.where(is_leaf, ~held, 0),
        )
        self._nodes = Known(np.stack(nodes, 1).astype(np.int32))
        self._thresholds = Known(np.append(thresholds, np.nan).astype(dtype)[branch])
        self._tabulate_votes(trees, tree_of_leaf, len(np.unique(held)) < len(held), dtype)

    @staticmethod
    def _number_sets(trees: Trees, columns: NDArray[Any], dtype: str) -> tuple[Known, Known]:
        """The feature and the members of each distinct set. `columns` is pointed at their tests."""
        numbers: dict[tuple[int, tuple[float, ...]], int] = {}
        first = columns.max(initial=-1) + 1
        for branch in np.flatnonzero(trees.modes >= EQ).tolist():
            key = int(columns[branch]), trees.sets.get(branch, (trees.splits[branch],))
            columns[branch] = first + numbers.setdefault(key, len(numbers))
        members = np.full((len(numbers), max((len(s) for _, s in numbers), default=0)), np.nan)
        for row, (_, values) in zip(members, numbers, strict=True):
            row[: len(values)] = values
        return Known(np.array([f for f, _ in numbers], np.int64)), Known(members.astype(dtype))

    def _tabulate_votes(
        self, trees: Trees, tree_of_leaf: NDArray[Any], shares_nodes: bool, dtype: str
    ) -> None:
        """A boosted tree votes for one target, so its leaves need only one value each."""
        leaves, targets, weights = (part[tree_of_leaf[trees.votes[0]] >= 0] for part in trees.votes)
        firsts = np.zeros(self.trees, np.int64)
        firsts[tree_of_leaf[leaves]] = targets
        is_narrow = (firsts[tree_of_leaf[leaves]] == targets).all() and not shares_nodes
        width = 1 if is_narrow else self.targets
        values, self._voted = (np.zeros((trees.leaves, width), kind) for kind in (dtype, bool))
        np.add.at(values, (leaves, targets % width), weights)
        self._voted[leaves, targets % width] = True
        self._values = Known(values)
        self._roots = Known(np.stack([np.arange(self.trees), firsts * is_narrow], 1).astype("i4"))

    def _columns(self, ctx: Context, x: Tensor) -> Tensor:
        if len(self._used) and self._used[-1] >= x.shape[1]:
            raise ValueError(f"expected {self._used[-1] + 1} features or more, got {x.shape[1]}")
        if len(self._used) != x.shape[1]:
            x = take(x, ctx.tensor(self._used if len(self._used) else np.array([0])), axis=1)
        if not len(self._sets[0].array):
            return x
        tested = take(x, ctx.tensor(self._sets[0]), axis=1)
        found = (tested.unsqueeze(2) == ctx.tensor(self._sets[1])).any(2).to(x.dtype)
        return concat(x, where(tested == tested, found, tested), axis=1)

    def sums(self, ctx: Context, x: Tensor) -> Tensor:
        """Each row's votes for each target, added up."""
        tables = map(ctx.tensor, (self._nodes, self._thresholds, self._roots, self._values))
        x = self._columns(ctx, x.detach())
        return forest(x, *tables, depth=self._depth, targets=self.targets)

    def extremes(self, ctx: Context, x: Tensor, sign: int) -> Tensor:
        """Each row's greatest vote for each target, or with `sign=-1` its least; 0 for none."""
        roots = self._roots.array + np.outer(np.arange(self.trees), [0, self.targets])
        tables = list(map(ctx.tensor, (self._nodes, self._thresholds, roots.astype(np.int32))))
        x = self._columns(ctx, x.detach())
        votes, cast = (
            forest(
                x, *tables, ctx.tensor(values), depth=self._depth, targets=self.trees * self.targets
            ).reshape(x.shape[0], self.trees, self.targets)
            for values in (self._values, self._voted.astype(x.dtype))
        )
        best = (sign * votes).masked_fill(cast == 0, -np.inf).amax(1)
        return (sign * best).masked_fill(cast.amax(1) == 0, 0)


def _least_passing(splits: NDArray[Any], is_strict: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The least number of this dtype that reaches or exceeds each split, or NaN if none does."""
    with np.errstate(over="ignore"):
        near = splits.astype(dtype)
        fails = np.where(is_strict, near <= splits, near < splits)
        least = np.where(fails, np.nextafter(near, np.array(np.inf, dtype)), near)
    return np.where(is_strict & (splits == np.inf), np.nan, least)


def _explore(trees: Trees) -> tuple[int, NDArray[Any]]:
    """The most tests on any path, and each leaf's tree, or -1 if none reaches it."""
    tree_of_leaf, count = np.full(trees.leaves, -1), len(trees.modes)
    front, owners = trees.roots, np.arange(len(trees.roots))
    for depth in range(count + 1):
        if ((front >= count) | (~front >= trees.leaves)).any():
            raise ValueError("expected each branch to lead to a node of the trees")
        tree_of_leaf[~front[front < 0]] = owners[front < 0]
        branches, first = np.unique(front[front >= 0], return_index=True)
        if not len(branches):
            return depth, tree_of_leaf
        front, owners = trees.children[branches].reshape(-1), owners[front >= 0][first].repeat(2)
    raise ValueError("expected trees, but some branches form a cycle")
