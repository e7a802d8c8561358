"""Changes to a graph that give a GPU fewer and better matrix products."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tynx.backend import Graph, Node, Spec

from ._values import Shape, replaced


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.specs = graph, list(graph.values)
        self.readers: defaultdict[int, list[Node]] = defaultdict(list)
        for node in (*graph.nodes, Node("output", tuple(graph.outputs), (), {}, "")):
            for index in node.inputs:
                self.readers[index].append(node)
        self._instead: dict[tuple[int, ...], list[Node]] = {}

    def shape(self, index: int) -> Shape:
        return tuple(self.specs[index].shape)

    def only_reader(self, node: Node, primitive: str) -> Node | None:
        readers = self.readers[node.outputs[0]]
        return readers[0] if [x.primitive for x in readers] == [primitive] else None

    def add(
        self, at: Node, primitive: str, inputs: Sequence[int], result: Shape | int, **settings: Any
    ) -> int:
        """A node in the place of `at`. Its result is a new value of that shape, or that old one."""
        if isinstance(result, tuple):
            self.specs.append(Spec(result, self.specs[inputs[0]].dtype))
            result = len(self.specs) - 1
        self._instead[at.outputs].append(
            Node(primitive, tuple(inputs), (result,), settings, at.label)
        )
        return result

    def remove(self, nodes: Iterable[Node]) -> None:
        self._instead.update({node.outputs: [] for node in nodes})

    def finished(self, nodes: Iterable[Node]) -> Graph:
        edited = [new for node in nodes for new in self._instead.get(node.outputs, (node,))]
        return self.graph._replace(values=self.specs, nodes=edited)


def _turn_products(editor: _Editor, products: Iterable[Node]) -> None:
    """(a b)ᵀ is bᵀ aᵀ. A weight's gradient then lies as the weight does."""
    for node in products:
        turn = editor.only_reader(node, "permute")
        if turn is not None and tuple(turn.settings["axes"]) == (1, 0):
            editor.remove([node, turn])
            factors = [
                editor.add(node, "permute", [x], editor.shape(x)[::-1], axes=(1, 0))
                for x in reversed(node.inputs)
            ]
            editor.add(node, "matmul", factors, turn.outputs[0])


def _projections(
    editor: _Editor, products: Iterable[Node], steady: set[int]
) -> Iterator[list[list[Node]]]:
    """Products of one value with steady weights, each with the node that adds any bias.

    Only those whose results are next reshaped, as heads are, since others would lose an epilogue.
    """
    families: defaultdict[tuple[int, int], list[list[Node]]] = defaultdict(list)
    for node in products:
        (x, weight), chain = node.inputs, [node]
        if x in steady or weight not in steady or len(editor.shape(weight)) != 2:
            continue
        if added := editor.only_reader(node, "add"):
            bias = _bias(node, added)
            chain += [added] * (bias in steady and editor.shape(bias) == editor.shape(weight)[1:])
        # Each part must start at a whole vector.
        if editor.only_reader(chain[-1], "reshape") and editor.shape(weight)[1] % 8 == 0:
            families[x, len(chain)].append(chain)
    return (chains for chains in families.values() if len(chains) > 1)


def _bias(product: Node, added: Node) -> int:
    return added.inputs[added.inputs[0] == product.outputs[0]]


def _merge(editor: _Editor, chains: Sequence[list[Node]]) -> None:
    first, weights = chains[0][0], [chain[0].inputs[1] for chain in chains]
    widths = [editor.shape(weight)[1] for weight in weights]
    *outer, depth = editor.shape(first.inputs[0])
    shape, rank = (*outer, sum(widths)), len(outer)
    editor.remove(node for chain in chains for node in chain)
    weight = editor.add(first, "concat", weights, (depth, shape[-1]), axis=1)
    whole = editor.add(first, "matmul", [first.inputs[0], weight], shape)
    if biases := [_bias(*chain) for chain in chains if len(chain) == 2]:
        bias = editor.add(first, "concat", biases, shape[-1:], axis=0)
        whole = editor.add(first, "add", [whole, bias], shape)
    for position, chain in enumerate(chains):
        starts, sizes = (
            (*[0] * rank, sum(widths[:position])),
            replaced(shape, rank, widths[position]),
        )
        where = {"starts": starts, "sizes": sizes, "steps": (1,) * len(shape)}
        editor.add(first, "slice", [whole], chain[-1].outputs[0], **where)


def rewritten(graph: Graph, max_elements: int) -> Graph:
    """No merged weight or result has more than `max_elements`."""
    steady, early, late = {*graph.stable, *graph.constants}, list[Node](), list[Node]()
    for node in graph.nodes:
        is_view = node.primitive in ("permute", "reshape") and node.inputs[0] in steady
        (early if is_view else late).append(node)
        steady.update(node.outputs * is_view)
    editor, products = _Editor(graph), [node for node in late if node.primitive == "matmul"]
    _turn_products(editor, products)
    for chains in _projections(editor, products, steady):
        parts = [(chain[0].inputs[1], chain[0].outputs[0]) for chain in chains]
        sizes = (sum(math.prod(editor.shape(x)) for x in side) for side in zip(*parts, strict=True))
        if max(sizes) <= max_elements:
            _merge(editor, chains)
    return editor.finished([*early, *late])
