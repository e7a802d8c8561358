"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend.arrays import slice_axis
from tynx.extend.primitives import argmax, concat
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import ML, reshaped
from tynx_onnx._operators.ml_forest import MEMBER, Forest, Trees
from tynx_onnx._operators.ml_scores import (
    Transform,
    as_rows,
    both_classes,
    label_table,
    labelled,
    table,
    transformed,
)

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]

_MODES = {f"BRANCH_{name}": i for i, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_MODES["LEAF"] = -1
_NODES = ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids")
_OPTIONAL = ("values", "values_as_tensor", "missing_value_tracks_true", "hitrates")
_VOTES = ("treeids", "nodeids", "ids", "weights", "weights_as_tensor")


def _listed_attributes(votes: str) -> tuple[str, ...]:
    """The attributes that `_listed_trees` reads from the node, or that change no result."""
    nodes = (f"nodes_{name}" for name in (*_NODES, *_OPTIONAL, "hitrates_as_tensor"))
    return (*nodes, *(f"{votes}_{name}" for name in _VOTES))


def _listed_trees(attributes: dict[str, Any], votes: str) -> Trees:
    """The older operators list branches and leaves together, and name each by tree and number."""

    def read(name: str, dtype: Any, like: NDArray[Any] | None = None) -> NDArray[Any]:
        array = np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype)
        if like is not None and array.shape != like.shape:
            raise ValueError(f"expected {len(like)} values in {name}, got {array.size}")
        return array

    if unknown := set(attributes.get("nodes_modes", ())) - _MODES.keys():
        raise ValueError(f"expected nodes_modes among {list(_MODES)}, got {sorted(unknown)}")
    modes = np.array([_MODES[name] for name in attributes.get("nodes_modes", ())], np.int64)
    if not len(modes):
        raise ValueError("expected at least one node in nodes_modes")
    trees, is_branch = read("nodes_treeids", np.int64, modes), modes >= 0
    keys = trees << 32 | read("nodes_nodeids", np.int64, modes)
    order = np.argsort(keys)
    references = np.where(
        is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch, dtype=np.int64)
    )

    def find(trees: NDArray[Any], numbers: NDArray[Any]) -> NDArray[Any]:
        wanted = trees << 32 | numbers
        found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
        for missing in np.flatnonzero(keys[found] != wanted)[:1]:
            raise ValueError(f"expected tree {trees[missing]} to have a node {numbers[missing]}")
        result: NDArray[Any] = references[found]
        return result

    sides = (read(f"nodes_{side}nodeids", np.int64, modes)[is_branch] for side in ("false", "true"))
    missing = "nodes_missing_value_tracks_true"
    voting_trees = read(f"{votes}_treeids", np.int64)
    voters = find(voting_trees, read(f"{votes}_nodeids", np.int64, voting_trees))
    targets = read(f"{votes}_ids", np.int64, voters)
    weights, counts = read(f"{votes}_weights", np.float64, voters), voters < 0
    return Trees(
        roots=references[np.sort(np.unique(trees, return_index=True)[1])],
        modes=modes[is_branch],
        features=read("nodes_featureids", np.int64, modes)[is_branch],
        splits=read("nodes_values", np.float64, modes)[is_branch],
        missing_is_true=(read(missing, bool, modes) if attributes.get(missing) else modes < -1)[
            is_branch
        ],
        children=np.stack([find(trees[is_branch], side) for side in sides], 1),
        sets={},
        leaves=int((~is_branch).sum()),
        votes=(~voters[counts], targets[counts], weights[counts]),
    )


def _aggregated(
    ctx: Context, x: Tensor, trees: Callable[[], Trees], targets: int, how: Aggregate
) -> Tensor:
    x = as_rows(x)
    forest = ctx.remembered(lambda: Forest(trees(), targets, x.dtype), x.dtype)
    if how in ("MIN", "MAX"):
        return forest.extremes(ctx, x, 1 if how == "MAX" else -1)
    return forest.sums(ctx, x) / forest.trees if how == "AVERAGE" else forest.sums(ctx, x)


@lowers("TreeEnsembleRegressor", domain=ML, gradient=False, ignores=_listed_attributes("target"))
def tree_regressor(
    ctx: Context,
    x: Tensor,
    *,
    n_targets: int = 1,
    aggregate_function: Aggregate = "SUM",
    base_values: list[float] | None = None,
    base_values_as_tensor: NDArray[Any] | None = None,
    post_transform: Transform = "NONE",
) -> Tensor:
    y = _aggregated(
        ctx, x, lambda: _listed_trees(ctx.node.attributes, "target"), n_targets, aggregate_function
    )
    base = (base_values or ()) if base_values_as_tensor is None else base_values_as_tensor
    if len(base):
        y = y + table(ctx, "base_values", base, y.dtype, n_targets)
    is_transformed = n_targets > 1 or post_transform == "PROBIT"
    return (transformed(y, post_transform) if is_transformed else y).float()


@lowers("TreeEnsembleClassifier", domain=ML, gradient=False, ignores=_listed_attributes("class"))
def tree_classifier(
    ctx: Context,
    x: Tensor,
    *,
    base_values: list[float] | None = None,
    base_values_as_tensor: NDArray[Any] | None = None,
    classlabels_int64s: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Tensor]:
    labels = label_table(classlabels_int64s, classlabels_strings)
    attributes = ctx.node.attributes
    base = (base_values or ()) if base_values_as_tensor is None else base_values_as_tensor

    def describe_votes() -> tuple[list[int], bool]:
        weights = attributes.get("class_weights_as_tensor", attributes.get("class_weights", ()))
        return sorted(set(attributes.get("class_ids", ()))), bool((np.asarray(weights) >= 0).all())

    voted, is_positive = ctx.remembered(describe_votes, "votes")
    scores = _aggregated(ctx, x, lambda: _listed_trees(attributes, "class"), len(labels), "SUM")
    if len(labels) != 2 or len(voted) != 1:
        if len(base):
            scores = scores + table(ctx, "base_values", base, scores.dtype)
        label = labelled(ctx, argmax(scores, axis=1), labels)
        return label, transformed(scores, post_transform).float()
    # The trees score only the positive class, whichever number they give it.
    score = slice_axis(scores, 1, voted[0], 1)
    score = score + float(base[voted[0] % len(base)]) if len(base) else score
    is_probability = is_positive and post_transform != "LOGISTIC"
    positive = reshaped(score > (0.5 if is_probability else 0), score.shape[0]).long()
    if len(base) == 2:
        scores = transformed(concat(-score, score, axis=1), post_transform)
    else:
        scores = both_classes(score, post_transform, is_probability)
    return labelled(ctx, positive, labels), scores.float()


@lowers("TreeEnsemble", domain=ML, since=5, gradient=False, ignores=("nodes_hitrates",))
def tree_ensemble(
    ctx: Context,
    x: Tensor,
    *,
    leaf_targetids: list[int],
    leaf_weights: NDArray[Any],
    nodes_falseleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_modes: NDArray[Any],
    nodes_splits: NDArray[Any],
    nodes_trueleafs: list[int],
    nodes_truenodeids: list[int],
    tree_roots: list[int],
    n_targets: int = 1,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: NDArray[Any] | None = None,
    nodes_missing_value_tracks_true: list[int] | None = None,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Tensor:
    def trees() -> Trees:
        modes = nodes_modes.astype(np.int64)
        if not np.isin(modes, range(MEMBER + 1)).all():
            raise ValueError(f"expected nodes_modes from 0 to {MEMBER}, got {np.unique(modes)}")
        numbers = np.array([nodes_falsenodeids, nodes_truenodeids], np.int64).T
        is_leaf = np.array([nodes_falseleafs, nodes_trueleafs], bool).T
        members = np.array([] if membership_values is None else membership_values, np.float64)
        groups = np.split(members, np.flatnonzero(np.isnan(members)))
        branches = np.flatnonzero(modes == MEMBER).tolist()
        if len(groups) < len(branches):
            raise ValueError(f"expected {len(branches)} sets of members, got {len(groups)}")
        return Trees(
            roots=np.array(tree_roots, np.int64),
            modes=modes,
            features=np.array(nodes_featureids, np.int64),
            splits=nodes_splits.astype(np.float64),
            missing_is_true=np.array(nodes_missing_value_tracks_true or [0] * len(modes), bool),
            children=np.where(is_leaf, ~numbers, numbers),
            sets={b: tuple(g[~np.isnan(g)]) for b, g in zip(branches, groups, strict=False)},
            leaves=len(leaf_targetids),
            votes=(np.arange(len(leaf_targetids)), np.array(leaf_targetids), leaf_weights),
        )

    y = _aggregated(ctx, x, trees, n_targets, typing.get_args(Aggregate)[aggregate_function])
    return transformed(y, typing.get_args(Transform)[post_transform]).to(x.dtype)
