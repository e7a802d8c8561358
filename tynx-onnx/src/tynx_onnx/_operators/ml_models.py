"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.arrays import transposed
from tynx.extend.primitives import argmax, concat, take, where
from tynx_onnx._ir.values import Known, Value
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import ML, reshaped
from tynx_onnx._operators.ml_scores import (
    Transform,
    as_rows,
    both_classes,
    label_table,
    labelled,
    table,
    transformed,
)

Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
_MAX_COUPLING_ROUNDS = 100


def _products(ctx: Context, x: Tensor, name: str, numbers: list[float], count: int) -> Tensor:
    """Each row's product with each of `count` vectors."""
    vectors = table(ctx, name, numbers, x.dtype, count, -1)
    if vectors.shape[1] != x.shape[1]:
        raise ValueError(f"expected {vectors.shape[1]} features, got {x.shape[1]}")
    return x @ transposed(vectors)


@lowers("LinearRegressor", domain=ML)
def linear_regressor(
    ctx: Context,
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: list[float] | None = None,
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> Tensor:
    y = _products(ctx, as_rows(x).float(), "coefficients", coefficients, targets)
    if intercepts:
        y = y + table(ctx, "intercepts", intercepts, "float32", targets)
    return y if targets == 1 and post_transform != "PROBIT" else transformed(y, post_transform)


@lowers("LinearClassifier", domain=ML, ignores=("multi_class",))
def linear_classifier(
    ctx: Context,
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: list[float] | None = None,
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Tensor]:
    labels = label_table(classlabels_ints, classlabels_strings)
    intercepts = intercepts or [0.0] * len(labels)
    scores = _products(ctx, as_rows(x).float(), "coefficients", coefficients, len(intercepts))
    scores = scores + table(ctx, "intercepts", intercepts, "float32")
    if len(intercepts) > 1:
        return labelled(ctx, argmax(scores, axis=1), labels), transformed(scores, post_transform)
    positive = reshaped(scores > 0, scores.shape[0]).long()
    if len(labels) == 2:
        return labelled(ctx, positive, labels), both_classes(scores, post_transform, True)
    return labelled(ctx, positive, np.arange(2).astype(str).astype(labels.dtype)), scores


def _similarities(
    ctx: Context, x: Tensor, vectors: list[float], count: int, kind: Kernel, settings: list[float]
) -> Tensor:
    gamma, offset, degree = settings or (0.0, 0.0, 0.0)
    if kind == "RBF":
        return (-gamma * _squared_distances(ctx, x, vectors, count)).exp()
    products = _products(ctx, x, "support_vectors", vectors, count)
    if kind == "LINEAR":
        return products
    scaled = gamma * products + offset
    return scaled**degree if kind == "POLY" else scaled.tanh()


def _squared_distances(ctx: Context, x: Tensor, numbers: list[float], count: int) -> Tensor:
    """From products, about the vectors' mean, so that features far from 0 don't cancel."""

    def build() -> list[Known]:
        vectors = np.array(numbers).reshape(count, -1)
        centre = vectors.mean(0).astype(np.float32)
        vectors -= centre
        parts = centre, -2 * vectors.T, (vectors * vectors).sum(1)
        return [Known(part.astype(np.float32)) for part in parts]

    centre, vectors, lengths = map(ctx.tensor, ctx.remembered(build, "centred"))
    if centre.shape[0] != x.shape[1]:
        raise ValueError(f"expected {centre.shape[0]} features, got {x.shape[1]}")
    x = x - centre
    return (x @ vectors + lengths + (x * x).sum(1, True)).relu()


@lowers("SVMRegressor", domain=ML, ignores=("post_transform",))
def svm_regressor(
    ctx: Context,
    x: Tensor,
    *,
    coefficients: list[float],
    rho: list[float],
    kernel_params: list[float] | None = None,
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    support_vectors: list[float] | None = None,
) -> Tensor:
    x = as_rows(x).float()
    if n_supports:
        x = _similarities(
            ctx, x, support_vectors or [], n_supports, kernel_type, kernel_params or []
        )
    y = _products(ctx, x, "coefficients", coefficients, 1) + rho[0]
    return (y > 0).float() * 2 - 1 if one_class else y


def _contests(
    vectors: list[float], coefficients: list[float], counts: list[int]
) -> tuple[Any, list[Known]]:
    """The support vectors; their weights for each pair of classes; and how wins become votes.

    The classes' vectors take turns, so that their opposite terms cancel as a sum goes along.
    """
    pairs, ends = list(itertools.combinations(range(len(counts)), 2)), np.cumsum([0, *counts])
    given = np.array(coefficients, np.float32).reshape(len(counts) - 1, ends[-1])
    weights = np.zeros((ends[-1], len(pairs)), np.float32)
    for pair, (i, j) in enumerate(pairs):
        weights[ends[i] : ends[i + 1], pair] = given[j - 1, ends[i] : ends[i + 1]]
        weights[ends[j] : ends[j + 1], pair] = given[i, ends[j] : ends[j + 1]]
    first, second = np.eye(len(counts), dtype=np.float32)[np.array(pairs).T]
    order = np.concatenate([(np.arange(count) + 0.5) / count for count in counts]).argsort()
    tables = [Known(weights[order]), Known(first - second), Known(second.sum(0))]
    return np.reshape(vectors, (len(order), -1))[order], tables


def _coupled(ctx: Context, wins: Tensor, classes: int) -> Tensor:
    """Class probabilities from those of each pair, by the iteration of Wu, Lin and Weng (2004).

    It stops where LIBSVM's does, which is visibly short of the limit.
    """
    rows, pairs = wins.shape
    places: NDArray[Any] = np.full((classes, classes), 2 * pairs)
    upper = np.triu_indices(classes, 1)
    places[upper], places.T[upper] = np.arange(pairs), pairs + np.arange(pairs)
    r = take(concat(wins, 1 - wins, 0 * wins[:, :1], axis=1), ctx.tensor(places), axis=1)
    eye = tynx.eye(classes, device=wins.device)
    q = eye * (r * r).sum(1, True) - r * transposed(r)
    p = tynx.full((rows, classes), 1 / classes, device=wins.device)
    for _ in range(_MAX_COUPLING_ROUNDS):
        qp = (q * p[:, None]).sum(2)
        unsettled = (qp - (p * qp).sum(1, True)).abs().amax(1, True) >= 0.005 / classes
        if not unsettled.any():
            break
        new = p
        for t in range(classes):
            change = ((new * qp).sum(1, True) - qp[:, t : t + 1]) / q[:, t, t : t + 1]
            new, qp = (new + change * eye[t]) / (1 + change), (qp + change * q[:, t]) / (1 + change)
        p = where(unsettled, new, p)
    return p


@lowers("SVMClassifier", domain=ML, eager=True)
def svm_classifier(
    ctx: Context,
    x: Tensor,
    *,
    coefficients: list[float],
    rho: list[float],
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    kernel_params: list[float] | None = None,
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: list[float] | None = None,
    prob_b: list[float] | None = None,
    support_vectors: list[float] | None = None,
    vectors_per_class: list[int] | None = None,
) -> tuple[Value, Tensor]:
    x, labels = as_rows(x).float(), label_table(classlabels_ints, classlabels_strings)
    counts = vectors_per_class or []
    if not sum(counts):
        scores = _products(ctx, x, "coefficients", coefficients, len(labels)) + rho[0]
        return labelled(ctx, argmax(scores, axis=1), labels), transformed(scores, post_transform)
    vectors, tables = ctx.remembered(lambda: _contests(support_vectors or [], coefficients, counts))
    weights, swing, votes = map(ctx.tensor, tables)
    near = _similarities(ctx, x, vectors, sum(counts), kernel_type, kernel_params or [])
    scores = near @ weights + table(ctx, "rho", rho, "float32", weights.shape[1])
    label = labelled(ctx, argmax((scores > 0).float() @ swing + votes, axis=1), labels)
    if prob_a:
        odds = scores * table(ctx, "prob_a", prob_a, "float32")
        wins = (-odds - table(ctx, "prob_b", prob_b, "float32")).sigmoid().clamp(1e-7, 1 - 1e-7)
        scores = _coupled(ctx, wins, len(counts))
    elif len(counts) == 2:
        return label, both_classes(scores, post_transform, post_transform != "NONE")
    return label, transformed(scores, post_transform)
