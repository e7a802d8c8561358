"""What a quantised model will hold, before any node of it is written."""

from __future__ import annotations

from dataclasses import dataclass, field

from tynx_onnx._quantize.draft import Draft
from tynx_onnx._quantize.layers import Layer, Weight
from tynx_onnx._quantize.placement import Placement, place
from tynx_onnx._quantize.ranges import Grid
from tynx_onnx._quantize.rounding import Rounded


@dataclass
class Plan:
    draft: Draft
    to: str
    weights: list[Weight]
    rounded: dict[Weight, Rounded] = field(default_factory=dict)
    """A weight that is not here stays in float."""
    grids: dict[str, Grid] = field(default_factory=dict)
    unrounded: set[str] = field(default_factory=set)
    """Activations that stay in float, and with them the layers that read them."""
    work: dict[Weight, int] = field(default_factory=dict)
    """The multiplications by each weight on the calibration data."""

    def placement(self) -> Placement:
        """Where static grids go. Only int8 has any."""
        if self.to != "int8":
            return Placement(set(), {}, set())
        floats = {weight for weight in self.weights if weight not in self.rounded}
        return place(self.draft, self.weights, floats, self.unrounded)

    def is_dynamic(self, weight: Weight, layer: Layer) -> bool:
        """Whether the layer finds its input's grid as it runs. In a subgraph it has to."""
        may = self.to == "int8-dynamic" or (self.to == "int8" and layer.is_inner)
        return may and weight.kind == "product" and layer.input not in self.unrounded
