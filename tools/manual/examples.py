"""An MkDocs hook that gives each linked example a page, so that links into `examples/` hold."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

EXAMPLES = Path(__file__).parents[2] / "examples"
LINK = re.compile(r"\]\(\.\./examples/([^)#]+?)/?\)")
LANGUAGES = {".py": "python", ".rs": "rust", ".toml": "toml", ".jsonl": "json"}


def listing(name: str) -> str:
    example = EXAMPLES / name
    paths = [example] if example.is_file() else sorted(example.rglob("*"))
    parts = [f"# `examples/{name}`"]
    for path in paths:
        if path.suffix in LANGUAGES and "target" not in path.relative_to(EXAMPLES).parts:
            title, code = path.relative_to(EXAMPLES).as_posix(), path.read_text(encoding="utf-8")
            parts.append(f'````{LANGUAGES[path.suffix]} title="{title}"\n{code}````')
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> None:
    texts = [page.content_string for page in files.documentation_pages()]
    for name in sorted({name for text in texts for name in LINK.findall(text)}):
        # A link to a missing example gets no page, and so fails the build.
        if (EXAMPLES / name).exists():
            uri, unlisted = f"examples/{name}.md", InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=listing(name), inclusion=unlisted))


def on_page_markdown(markdown: str, **_: object) -> str:
    # This title tells the tests not to run a block, and tells a reader nothing.
    return LINK.sub(r"](examples/\1.md)", markdown).replace(' title="sketch"', "")
