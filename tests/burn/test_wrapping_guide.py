"""The guide to wrapping a Burn backend, built as printed but for Flex in the place of CUDA."""

import os
import re
import shutil
import subprocess
import sys

from support.burn_crates import ROOT

REPLACEMENTS = {
    'burn-cuda = "=0.22.1"': (
        'burn-flex = { version = "=0.22.1", default-features = false, features = ["std", "simd"] }'
    ),
    "burn_cuda::Cuda": "burn_flex::Flex as Cuda",
    "../tynx/": f"{ROOT}/",
}


def write_the_guides_files(folder):
    guide = (ROOT / "docs/backends.md").read_text().split("## Wrapping another Burn backend")[1]
    for old, new in REPLACEMENTS.items():
        assert old in guide
        guide = guide.replace(old, new)
    for name, text in re.findall(r"^```\w.*?\n(?:#|//) (\S+)\n(.*?)^```", guide, re.M | re.S):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    # The same versions as the workspace's, which are compiled already.
    shutil.copyfile(ROOT / "Cargo.lock", folder / "Cargo.lock")


def python(*arguments, cwd, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-20000:]
    return done.stdout


def test_the_wrapper_builds_and_passes_the_kit(tmp_path):
    crate, site = tmp_path / "crate", tmp_path / "site"
    write_the_guides_files(crate)
    python("-m", "maturin", "build", "--release", "-i", sys.executable, "-o", tmp_path, cwd=crate)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    script = "import tynx.testing; print(tynx.testing.check_backend('cuda'))"
    report = python("-c", script, cwd=tmp_path, PYTHONPATH=str(site))
    assert re.fullmatch(r"\d{4} passed, 0 failed\n", report), report
