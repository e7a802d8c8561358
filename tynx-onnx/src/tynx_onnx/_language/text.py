"""Text and chats as tokens, and tokens as text."""

from __future__ import annotations

import importlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from tynx_onnx._language.folder import Folder

Messages: TypeAlias = Sequence[Mapping[str, Any]]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"a language model's text needs {name.partition('.')[0]}, which tynx's extra `text` has"
        ) from error


class Tokenizer:
    """A folder's tokenizer and chat template."""

    def __init__(self, folder: Folder) -> None:
        path, self._folder = folder.path / "tokenizer.json", folder
        if not path.is_file():
            raise FileNotFoundError(
                f"expected a tokenizer in {str(folder.path)!r}, but it has no tokenizer.json; copy "
                "that from the model that was exported"
            )
        load = _library("tokenizers").Tokenizer.from_file
        try:
            self._tokenizer = load(str(path))
        except Exception as error:  # The library raises no narrower class.
            raise ValueError(f"cannot read the tokenizer {str(path)!r}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = folder.settings("special_tokens_map.json")
        self._config |= folder.settings("tokenizer_config.json")
        self._special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self._config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end an answer. The first is the usual one."""
        own = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        return tuple(dict.fromkeys([own] * (own is not None) + list(self._folder.stop_tokens)))

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        """`framed` adds what the tokenizer puts around a text, such as a first token."""
        return list(self._encoding(text, framed).ids)

    def encode_with_ends(self, text: str) -> list[tuple[int, int]]:
        """Each token of a rendered chat, with the place in `text` where it ends."""
        encoding = self._encoding(text, False)
        return [
            (token, end) for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def _encoding(self, text: str, framed: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"expected text, got half a character: {error.object[error.start]!r}"
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=framed)

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text as it comes, in whole characters. `after` is the text that it continues."""
        stream = _library("tokenizers.decoders").DecodeStream(skip_special_tokens=True)
        for token in after[-8:]:  # Some tokenizers drop the space that a text starts with.
            stream.step(self._tokenizer, token)
        return filter(None, (stream.step(self._tokenizer, token) for token in tokens))

    @cached_property
    def _template_source(self) -> str | None:
        path = self._folder.path / "chat_template.jinja"
        if path.is_file():
            return path.read_text("utf-8-sig")
        source = (self._config | self._folder.settings("chat_template.json")).get("chat_template")
        if isinstance(source, list):
            return {each["name"]: each["template"] for each in source}.get("default")
        return source

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_source)

    @cached_property
    def _template(self) -> Any:
        environment = _library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _as_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        # Transformers' own tag marks the answers, and prints its contents as they are.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", self._template_source or "")
        return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))

    def render(self, messages: Messages, *, asking: bool, tools: Any = None) -> str:
        """A chat as the model reads it. `asking` ends it where the assistant starts to answer."""
        if not self.has_chat_template:
            raise ValueError(
                f"expected a chat template in {str(self._folder.path)!r}, found none; this model "
                "only continues plain text"
            )
        given = {"messages": messages, "add_generation_prompt": asking, "tools": tools}
        try:
            return str(self._template.render(self._special | given))
        except (_library("jinja2").TemplateError, TypeError, OverflowError) as error:
            raise ValueError(f"the model's chat template fails: {error}") from None


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise _library("jinja2").TemplateError(message)
