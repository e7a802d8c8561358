"""`tynx inspect`."""

from __future__ import annotations

import argparse
import json
import math
import warnings
from collections import Counter
from typing import Any

from tynx_onnx._commands.text import shape_text, shown, table
from tynx_onnx._ir.interface import Interface, ValueInfo
from tynx_onnx._ir.protos import all_nodes
from tynx_onnx._operators._binding import registry
from tynx_onnx._reading.importing import Importer
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._runtime.support import unsupported
from tynx_onnx._training.model import Model
from tynx_onnx._training.report import TrainabilityReport


def inspect(arguments: argparse.Namespace) -> None:
    facts = _structure(arguments.model)
    report = None
    if not facts["unsupported"]:
        with warnings.catch_warnings(action="ignore"):  # The report says the same.
            report = Model(arguments.model).trainability_report()
    facts |= _training(report)
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return
    print("\n\n".join(_sections(facts)))
    if arguments.verbose and report is not None:
        print(f"\n{report}")


def _described(info: ValueInfo) -> dict[str, Any]:
    shape = info.shape if info._has_shape else None
    return {"name": info.name, "type": info.type, "dtype": info.dtype, "shape": shape}


def _structure(path: str) -> dict[str, Any]:
    """What can be told of any well-formed model, without reading its weights."""
    with ModelFile(path) as file:
        proto, built = file.proto, Importer(file, registry.has_lowering)
    interface = Interface(proto, built.graph.inputs)
    operators = Counter(
        node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for node in all_nodes(proto.graph.node)
    )
    return {
        "format": 1,
        "path": path,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import},
        "metadata": {str(entry.key): str(entry.value) for entry in proto.metadata_props},
        "inputs": list(map(_described, interface.inputs)),
        "outputs": list(map(_described, interface.outputs)),
        "operators": dict(operators.most_common()),
        "unsupported": [entry._asdict() for entry in unsupported(built.graph.pruned())],
        "stored_values": sum(math.prod(entry.shape) for entry in built.stored.values()),
    }


def _training(report: TrainabilityReport | None) -> dict[str, Any]:
    if report is None:
        problems = ["it has unsupported operators"]
        return {"parameters": None, "trainable": False, "problems": problems, "trainability": None}
    return {
        "parameters": sum(entry.size for entry in report.parameters),
        "trainable": report.is_trainable,
        "problems": report.problems(),
        "trainability": report.to_dict(),
    }


def _sections(facts: dict[str, Any]) -> list[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    header = [("producer", facts["producer"] or "unknown"), ("opsets", opsets)]
    header += [(key, value[:100]) for key, value in facts["metadata"].items()]
    sections = [table(shown(facts["path"]), header)]
    for side in ("inputs", "outputs"):
        rows = [
            (each["name"], each["type"], "" if each["shape"] is None else shape_text(each["shape"]))
            for each in facts[side]
        ]
        sections.append(table(side.capitalize(), rows))
    operators = facts["operators"]
    sections.append(table(f"Operators ({sum(operators.values()):,} nodes)", [*operators.items()]))
    refused = [
        (each["op_type"], each["domain"] or "ai.onnx", each["reason"], _nodes(each["nodes"]))
        for each in facts["unsupported"]
    ]
    sections.append(table("Unsupported", refused))

    report, counts = facts["trainability"], [("stored", f"{facts['stored_values']:,} values")]
    if report is not None:
        fixed = [entry for entry in report["constants"] if entry["frozen"]]
        groups = {
            "trainable": report["parameters"],
            "buffers": report["buffers"],
            "quantised": fixed,
        }
        counts += [
            (role, f"{sum(math.prod(e['shape']) for e in group):,} values in {len(group)} tensors")
            for role, group in groups.items()
            if group or role == "trainable"
        ]
    total = len(report["parameters"]) if report else 0
    verdict = [(problem,) for problem in facts["problems"]]
    verdict += [
        (f"the gradient of {name!r} reaches {len(found)} of {total} parameters",)
        for name, found in (report["outputs"] if report else {}).items()
    ]
    title = f"Trainable: {'yes' if facts['trainable'] else 'no'}"
    return [*sections, table("Parameters", counts), table(title, verdict)]


def _nodes(names: list[str]) -> str:
    return f"node {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
