"""The docs' code runs, and their links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.pages import blocks_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(blocks_of(page))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    shutil.copy(ROOT / "examples/pretrained/mnist-8x8.onnx", tmp_path / "model.onnx")
    (tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    command = [sys.executable, "-W", "error::UserWarning", "page.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_demo_improves_a_model_that_onnx_runtime_then_reads(tmp_path):
    import onnxruntime
    from sklearn.datasets import load_digits

    tuned = tmp_path / "tuned.onnx"
    command = [sys.executable, ROOT / "examples/finetune_digits.py", "--output", tuned]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    before, after = map(float, re.findall(r"accuracy \w+: ([\d.]+)%", printed))
    assert before < 90 and after > 97

    digits = load_digits()
    feeds = {"image": (digits.images[:, None] / 16).astype("float32")}
    (logits,) = onnxruntime.InferenceSession(tuned).run(None, feeds)
    assert (logits.argmax(1) == digits.target).mean() > 0.97
