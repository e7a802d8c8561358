"""A language model's folder, as ONNX Runtime GenAI's builder or Optimum writes it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tynx.extend import files

_GENAI = "genai_config.json"
_ARCHITECTURES = (b'ForCausalLM"', b'LMHeadModel"')
_USUAL_FILES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")
_COMPANIONS = (
    *(_GENAI, "config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
)


def is_language_folder(path: str | os.PathLike[str]) -> bool:
    """Whether this folder, or the folder of this file, says that it holds a language model."""
    given = Path(path).absolute()
    folder = _root(given)
    if (folder / _GENAI).is_file():
        return True
    config = folder / "config.json"
    if not config.is_file():
        return False
    return given.is_dir() or any(kind in config.read_bytes() for kind in _ARCHITECTURES)


def _root(given: Path) -> Path:
    folder = given if given.is_dir() else given.parent
    is_inner = folder.name == "onnx" and not any((folder / name).exists() for name in _COMPANIONS)
    return folder.parent if is_inner else folder


class Folder:
    """`path` is the folder, or one ONNX file in it or in its `onnx` folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        given = Path(path).absolute()
        if not given.exists():
            raise FileNotFoundError(
                f"expected a language model's folder, but {os.fspath(path)!r} does not exist"
            )
        self.path = _root(given)
        genai, config = self.settings(_GENAI).get("model", {}), self.settings("config.json")
        self._decoder: dict[str, Any] = genai.get("decoder", {})
        generation = self.settings("generation_config.json")
        self._configs = genai, generation, config.get("text_config"), config
        self.model_file = self._find_model() if given.is_dir() else given

    def settings(self, name: str) -> dict[str, Any]:
        """The contents of one of its JSON files, or nothing if it has no such file."""
        path = self.path / name
        if not path.is_file():
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"expected JSON in {str(path)!r}: {error}") from None
        if not isinstance(contents, dict):
            raise ValueError(f"expected an object in {str(path)!r}, got {str(contents)[:40]}")
        return contents

    def _find_model(self) -> Path:
        if name := self._decoder.get("filename"):
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"expected {_GENAI} to name a file in its folder, got {name!r}")
            return self.path / str(name)
        places = self.path, self.path / "onnx"
        usual = [place / name for name in _USUAL_FILES for place in places]
        found = [path for path in usual if path.is_file()][:1]
        found = found or sorted(path for place in places for path in place.glob("*.onnx"))
        if not found:
            raise FileNotFoundError(
                f"expected an ONNX file in {str(self.path)!r}, found none; export the model with "
                "ONNX Runtime GenAI's builder or with Optimum"
            )
        if len(found) > 1:
            names = ", ".join(str(path.relative_to(self.path)) for path in found)
            raise ValueError(
                f"{str(self.path)!r} has several models; give the path of one: {names}"
            )
        return found[0]

    @property
    def continuation_file(self) -> Path | None:
        """The second file of an Optimum export that is not merged, which takes the cache."""
        name = self.model_file.name.replace("decoder_model", "decoder_with_past_model")
        path = self.model_file.with_name(name)
        return path if path != self.model_file and path.is_file() else None

    def _first(self, *keys: str) -> Any:
        values = (config.get(key) for config in self._configs if config for key in keys)
        return next((value for value in values if value is not None), None)

    @property
    def context_length(self) -> int | None:
        length = self._first(*_CONTEXT_KEYS)
        return None if length is None else int(length)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        ends = self._first("eos_token_id")
        return () if ends is None else tuple(ends) if isinstance(ends, list) else (ends,)

    def copy_companions(self, target: Path) -> None:
        """Give `target` this folder's settings, tokenizer and licence, and no other model's."""
        notices = [path.name for path in self.path.glob("LICEN[CS]E*")]
        for name in (*_COMPANIONS, *notices):
            if (self.path / name).is_file():
                with files.replacing(target / name) as stream:
                    stream.write((self.path / name).read_bytes())
            elif name in _COMPANIONS:
                (target / name).unlink(missing_ok=True)
