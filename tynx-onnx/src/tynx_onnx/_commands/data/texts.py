"""Texts as a model's inputs, through the tokenizer that lies beside it."""

from __future__ import annotations

import argparse
import json
import os
import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tynx.extend import files
from tynx_onnx._commands.feeds import Array, as_declared
from tynx_onnx._ir.dtypes import INTEGERS
from tynx_onnx._ir.interface import ValueInfo

Tokens: TypeAlias = tuple[list[int], list[int]]
"""A text's ids, and which text of a pair each belongs to."""

_ROLES = {"mask": "mask", "type|segment": "types", "position": "positions"}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")
_USUAL_LENGTH, _LEAST_LENGTH = 256, 16


def input_role(info: ValueInfo) -> str:
    return next((role for name, role in _ROLES.items() if re.search(name, info.name, re.I)), "ids")


def takes_tokens(inputs: Sequence[ValueInfo]) -> bool:
    ids = [info for info in inputs if input_role(info) == "ids"]
    return len(ids) == 1 and ids[0].dtype in INTEGERS and len(ids[0].shape) in (0, 2)


def beside(model: files.PathLike, *names: str) -> Path | None:
    """The first of these files in a model's folder, or above it if that is called `onnx`."""
    folder = Path(os.path.abspath(model)).parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((x / name for x in folders for name in names if (x / name).is_file()), None)


def settings_in(path: Path | None) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path and path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path}: expected JSON: {error}") from None
    return settings if isinstance(settings, dict) else {}


class Texts:
    """Columns of texts. Two are joined as a pair, unless they are asked for apart."""

    def __init__(
        self,
        columns: Sequence[Sequence[str]],
        arguments: argparse.Namespace,
        inputs: Sequence[ValueInfo],
    ) -> None:
        self.columns = [[text.replace("\xa0", " ") for text in column] for column in columns]
        self._inputs = inputs
        self.path = _tokenizer_path(arguments)
        settings = settings_in(self.path.with_name("tokenizer_config.json"))
        self._tokenizer = tokenizer = _tokenizer(self.path, settings)
        self._original: str = tokenizer.to_str()
        usual = map(tokenizer.token_to_id, (str(settings.get("pad_token")), "[PAD]", "<pad>"))
        known = (tokenizer.padding or {}).get("pad_id"), *usual
        self.pad_id: int = next((each for each in known if each is not None), 0)

        sizes = [size for info in inputs for size in info.shape[1:2] if isinstance(size, int)]
        self._is_fixed = bool(sizes)
        if sizes and arguments.max_length not in (None, sizes[0]):
            raise ValueError(
                f"--max-length: the model takes {sizes[0]}, got {arguments.max_length}"
            )
        limits = (
            (tokenizer.truncation or {}).get("max_length"),
            settings.get("model_max_length"),
            settings_in(beside(arguments.model, "config.json")).get("max_position_embeddings"),
        )
        usual_length = min([_USUAL_LENGTH, *(int(x) for x in limits if isinstance(x, int | float))])
        self.length: int = sizes[0] if sizes else arguments.max_length or usual_length
        if self.length <= (added := tokenizer.num_special_tokens_to_add(len(columns) == 2)):
            raise ValueError(f"--max-length: expected more than {added} tokens, got {self.length}")
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.length)

    def _encoded(self, texts: Sequence[Any]) -> list[Tokens]:
        encodings = self._tokenizer.encode_batch(texts)
        if cut := sum(bool(each.overflowing) for each in encodings):
            advice = "" if self._is_fixed else "; see --max-length"
            message = f"{cut} of {len(texts)} texts are cut off after {self.length} tokens{advice}"
            warnings.warn(message, stacklevel=1)
        for text, each in zip(texts, encodings, strict=True):
            if not each.ids:
                raise ValueError(f"{self.path} gives no token for the text {text!r}")
        return [(each.ids, each.type_ids) for each in encodings]

    @cached_property
    def _joined(self) -> list[Tokens]:
        is_pair = len(self.columns) == 2
        return self._encoded(list(zip(*self.columns, strict=True)) if is_pair else self.columns[0])

    @cached_property
    def _apart(self) -> list[Tokens]:
        return self._encoded([text for column in self.columns for text in column])

    def first(self) -> list[Array]:
        """The very first text alone, which spares encoding the others."""
        encoding = self._tokenizer.encode(self.columns[0][0])
        return (
            self._padded([(encoding.ids, encoding.type_ids)]) if encoding.ids else self.joined([0])
        )

    def joined(self, indices: Sequence[int]) -> list[Array]:
        return self._padded([self._joined[index] for index in indices])

    def apart(self, indices: Sequence[int]) -> list[Array]:
        """One batch: the first column's texts, then the second's, and so on."""
        starts = range(0, len(self._apart), len(self.columns[0]))
        return self._padded([self._apart[start + index] for start in starts for index in indices])

    def _padded(self, texts: Sequence[Tokens]) -> list[Array]:
        longest = max(len(ids) for ids, _ in texts)
        # Two lengths to each doubling: little padding, and few shapes to compile.
        step = max(1 << max(longest.bit_length() - 2, 0), _LEAST_LENGTH)
        length = self.length if self._is_fixed else min(-(-longest // step) * step, self.length)
        arrays = {role: np.zeros((len(texts), length), np.int64) for role in ("mask", "types")}
        arrays["ids"] = arrays["mask"] + self.pad_id
        arrays["positions"] = arrays["mask"] + np.arange(length)
        for row, (ids, types) in enumerate(texts):
            for role, values in (("ids", ids), ("types", types), ("mask", [1])):
                arrays[role][row, : len(ids)] = values
        return [as_declared(arrays[input_role(info)], info) for info in self._inputs]

    def keep_beside(self, model: Path) -> None:
        """A model is of no use without its tokenizer, so one saved elsewhere gets a copy."""
        found = beside(model, *_TOKENIZER_FILES)
        if found is None:
            with files.replacing(model.with_name("tokenizer.json")) as stream:
                stream.write(self._original.encode())
        elif found.read_bytes() not in (self.path.read_bytes(), self._original.encode()):
            message = f"{found} differs from {self.path}, with which the model was tuned"
            warnings.warn(message, stacklevel=1)


def _tokenizer_path(arguments: argparse.Namespace) -> Path:
    given = arguments.tokenizer and Path(arguments.tokenizer)
    if given and given.is_file():
        return Path(given)
    if found := beside(given / "model" if given else arguments.model, *_TOKENIZER_FILES):
        return found
    place = f"in {arguments.tokenizer!r}" if given else f"beside {arguments.model!r}"
    raise FileNotFoundError(
        f"texts need the model's tokenizer, but there is no tokenizer.json or vocab.txt {place}; "
        "name it with --tokenizer"
    )


def _tokenizer(path: Path, settings: dict[str, Any]) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError("texts need the extra tynx[text]: pip install tokenizers") from error
    try:
        if path.suffix != ".txt":
            return tokenizers.Tokenizer.from_file(str(path))
        is_cased = re.search(r"^(##)?[A-Z]", path.read_text("utf-8"), re.M) is not None
        lowercase = settings.get("do_lower_case", not is_cased)
        return tokenizers.BertWordPieceTokenizer(str(path), lowercase=lowercase)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path}: cannot read the tokenizer: {error}") from None
