"""A file of chats, pairs or text as the tokens to tune on."""

from __future__ import annotations

import re
import warnings
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from tynx.extend.data import read_records, read_text
from tynx_onnx._language.records import Chat, fields_of, is_learned, parse
from tynx_onnx._language.text import Tokenizer

_TEXT_WINDOW = 256
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".npz", ".parquet", ".xlsx"}
_LINES_SHOWN = 8


class Example(NamedTuple):
    tokens: list[int]
    learned: list[bool]
    """Which tokens the loss asks for. Never the first, which nothing precedes."""


class Reader:
    """A chat over `context` tokens is refused. One over `max_length`, if that is given, is cut."""

    def __init__(self, tokenizer: Tokenizer, context: int | None, max_length: int | None) -> None:
        if max_length is not None and not 2 <= max_length <= (context or max_length):
            limit = f"to the model's context of {context}" if context else "up"
            raise ValueError(f"--max-length: expected from 2 {limit}, got {max_length}")
        self._tokenizer, self._context, self._max_length = tokenizer, context, max_length
        self._end = list(tokenizer.stop_tokens[:1])

    def read(self, path: Path, encoding: str | None) -> list[Example]:
        suffixes = {suffix.lower() for suffix in path.suffixes}
        if path.is_dir() or suffixes & _TABLE_SUFFIXES:
            raise ValueError(f"expected a file of JSON Lines or of plain text, got {str(path)!r}")
        text = None if suffixes & _JSON_SUFFIXES else read_text(path, encoding, "--encoding")
        if text is None or re.match(r'[\s\[]*\{\s*"', text):
            examples = self._of_records(path, read_records(path, encoding, "--encoding"))
        else:
            text = normalize("NFC", re.sub(r"\r\n?", "\n", text)).rstrip()
            examples = self._of_text(text) if text else []
        if not examples:
            raise ValueError(f"expected something to learn in {str(path)!r}, but it is empty")
        return examples

    def _of_records(self, path: Path, records: list[tuple[int, Any]]) -> list[Example]:
        examples: list[Example] = []
        problems, cut = [], []
        for line, record in records:
            try:
                whole = self._of_record(record)
                fitting = list(map(self._fitted, whole))
            except ValueError as error:
                problems.append((line, error))
                continue
            examples += fitting
            cut += [line] * (fitting != whole)
        if problems:
            (line, problem), others = problems[0], [line for line, _ in problems[1:]]
            rest = f"; also bad: {_lines(others)}" if others else ""
            raise ValueError(f"{path}, line {line}: {problem}{rest}")
        if cut:
            warnings.warn(f"{path}: cut to {self._max_length} tokens: {_lines(cut)}", stacklevel=1)
        return examples

    def _of_record(self, record: Any) -> list[Example]:
        fields = fields_of({"messages": record} if isinstance(record, list) else record, "the line")
        parsed = parse(fields)
        if isinstance(parsed, str):
            return self._of_text(parsed)
        roles = [message["role"] for message in parsed]
        if roles == ["user", "assistant"] and not self._tokenizer.has_chat_template:
            prompt = self._tokenizer.encode(parsed[0]["content"])
            answer = self._tokenizer.encode(parsed[1]["content"], framed=False) + self._end
            return [_example(prompt + answer, [False] * len(prompt) + [True] * len(answer))]
        return self._of_chat(parsed, fields.get("tools"))

    def _of_text(self, text: str) -> list[Example]:
        tokens = self._tokenizer.encode(text) + self._end
        size = self._max_length or min(_TEXT_WINDOW, self._context or _TEXT_WINDOW)
        windows = (tokens[start : start + size] for start in range(0, len(tokens) - 1, size - 1))
        return [_example(window, [True] * len(window)) for window in windows]

    def _of_chat(self, chat: Chat, tools: Any) -> list[Example]:
        """One example, unless the template rewrites a turn once another follows it."""
        texts: list[tuple[str, list[range]]] = []
        for index in (index for index, message in enumerate(chat) if is_learned(message)):
            if not index:
                raise ValueError("expected a message before the assistant's first, got none")
            asked = self._tokenizer.render(chat[:index], asking=True, tools=tools)
            text = self._tokenizer.render(chat[: index + 1], asking=False, tools=tools)
            answers = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
            start = sum(takewhile(bool, map(eq, asked, text)))
            texts.append((text, [*answers, range(start + 1, len(text) + 1)]))
        return [self._marked(*each) for each in texts]

    def _marked(self, text: str, answers: list[range]) -> Example:
        """`answers` are where in `text` the tokens of each answer can end."""
        encoded, stops = self._tokenizer.encode_with_ends(text), self._tokenizer.stop_tokens
        tokens, learned, is_closed = [token for token, _ in encoded], [False] * len(encoded), False
        for answer in answers:
            places = [index for index, (_, end) in enumerate(encoded) if end in answer]
            if not places:
                raise ValueError("the model's chat template leaves the assistant's answer out")
            ends = [index for index in places if tokens[index] in stops]
            last, is_closed = (ends or places)[-1], bool(ends)
            learned[places[0] : last + 1] = [True] * (last + 1 - places[0])
        count, ending = len(learned) - learned[::-1].index(True), [] if is_closed else self._end
        return _example(tokens[:count] + ending, learned[:count] + [True] * len(ending))

    def _fitted(self, example: Example) -> Example:
        count, limit = len(example.tokens), self._max_length
        if limit is None and self._context is not None and count > self._context:
            raise ValueError(
                f"expected at most {self._context} tokens, the model's context, got {count}; "
                "shorten it, or cut every chat with --max-length"
            )
        if not any(example.learned[:limit]):
            raise ValueError(f"expected some of the answer in its first {limit or count} tokens")
        return Example(example.tokens[:limit], example.learned[:limit])


def _example(tokens: list[int], learned: list[bool]) -> Example:
    return Example(tokens, [False, *learned[1:]])


def _lines(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:_LINES_SHOWN]))
    more = len(numbers) - _LINES_SHOWN
    return f"line{'s' * (len(numbers) > 1)} {listed}" + (f" and {more} more" if more > 0 else "")
