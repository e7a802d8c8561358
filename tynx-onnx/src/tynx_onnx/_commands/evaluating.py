"""`tynx evaluate`."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from tynx.extend import files
from tynx_onnx._commands import plots
from tynx_onnx._commands.data import repeat_preprocessing
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.running import is_same_file, prepare
from tynx_onnx._commands.runs import notes
from tynx_onnx._commands.tasks import describe, open_task


def evaluate(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        plots.check_format(files.destination(arguments.plot))
        if any(is_same_file(arguments.plot, x) for x in (arguments.model, arguments.data)):
            raise ValueError(
                f"{arguments.plot!r} is an input of this command; write to another file"
            )
    prepare(arguments)
    note = notes(arguments)
    network = Network(arguments, note)
    repeat_preprocessing(arguments, network.metadata)
    task = open_task(arguments, network, arguments.task)
    task.match()
    for line in describe(task):
        note(line)
    count = task.data.count
    score = task.score(task.results(range(count), arguments.batch_size))
    if arguments.plot:
        plots.save(Path(arguments.plot), score.draw, f"{score} on {count:,} samples")
    if arguments.json:
        metrics = {name: x if math.isfinite(x) else None for name, x in score.figures.items()}
        print(json.dumps({"format": 1, "task": task.name, "samples": count, "metrics": metrics}))
    else:
        print(f"{score} on {count} samples" + f"; wrote {arguments.plot}" * bool(arguments.plot))
