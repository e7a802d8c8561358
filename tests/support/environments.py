"""Fresh interpreters that can see only the distributions they are given."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from packaging.requirements import Requirement


class Environment:
    """Links to some distributions and what they declare that they need, and nothing else."""

    def __init__(self, folder, *distributions):
        self.folder, self._linked = Path(folder), set()
        for name in distributions:
            self._link(name)

    def _link(self, name):
        package = name.replace("-", "_").lower()
        if package in self._linked:
            return
        self._linked.add(package)
        distribution = importlib.metadata.distribution(name)
        if package.startswith("tynx"):
            # Ours may be editable installs, whose files are not where their records are.
            origin = importlib.util.find_spec(package.removesuffix("_core")).origin
            paths = {Path(origin).parent}
            self._register(package, distribution.read_text("entry_points.txt"))
        else:
            tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
            paths = {Path(distribution.locate_file(top)) for top in tops}
        for path in paths:
            (self.folder / path.name).symlink_to(path)
        for requirement in map(Requirement, ["tynx-core", *(distribution.requires or ())]):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                self._link(requirement.name)

    def _register(self, package, entry_points):
        info = self.folder / f"{package}-1.0.dist-info"
        info.mkdir()
        name = package.replace("_", "-")
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)

    def add_plugin(self, package, name, source):
        (self.folder / f"{package}.py").write_text(textwrap.dedent(source))
        self._register(package, f"[tynx]\n{name} = {package}\n")

    def run(self, source, **variables):
        """What a script prints. It must succeed."""
        inherited = {k: v for k, v in os.environ.items() if k != "TYNX_BACKEND"}
        result = subprocess.run(
            [sys.executable, "-S", "-c", textwrap.dedent(source)],
            env={**inherited, "PYTHONPATH": str(self.folder), **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout
