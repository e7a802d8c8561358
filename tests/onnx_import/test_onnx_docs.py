"""Runs the code of the pages on ONNX models."""

import re
from pathlib import Path

import onnx
import pytest

from support.small_models import mlp

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["onnx.md", "fine-tuning.md"])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    onnx.save(mlp(batch=1), "batch_of_one.onnx")
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
