"""`tynx generate`."""

from __future__ import annotations

import argparse
import io
import re
import sys
from collections.abc import Iterator

from tynx_onnx._commands.running import prepare
from tynx_onnx._language.model import LanguageModel

_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")


def generate(arguments: argparse.Namespace) -> None:
    prepare(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="replace")
    model = LanguageModel(arguments.model, backend=arguments.backend)
    is_chat = model._tokenizer.has_chat_template and not arguments.raw
    if arguments.system is not None and not is_chat:
        raise ValueError("--system: expected a model with a chat template, and no --raw")
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    turns: list[dict[str, str]] = []
    for prompt in _typed_lines() if arguments.prompt is None else [arguments.prompt]:
        if not prompt.strip():
            raise ValueError("expected a prompt, got an empty one")
        turns.append({"role": "user", "content": prompt})
        tokens = _fitting(model, opening, turns) if is_chat else model.encode(prompt)
        turns.append({"role": "assistant", "content": _answer(model, tokens, is_chat, arguments)})


def _typed_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        _note("type a message; Ctrl-D ends the chat")
    while True:
        try:
            line = input("> " if is_terminal else "")
        except EOFError:
            return
        if line.strip():
            yield line.removesuffix("\r")


def _fitting(
    model: LanguageModel, opening: list[dict[str, str]], turns: list[dict[str, str]]
) -> list[int]:
    """The chat's tokens, once it has lost as many of its oldest turns as it must."""
    tokens = model.encode(opening + turns)
    while len(turns) > 1 and model.context_length and len(tokens) >= model.context_length:
        _note("the context is full, so the model forgets the oldest turn")
        del turns[:2]
        tokens = model.encode(opening + turns)
    return tokens


def _answer(
    model: LanguageModel, prompt: list[int], is_chat: bool, arguments: argparse.Namespace
) -> str:
    options = {name: getattr(arguments, name) for name in _SAMPLING}
    options["stop_tokens"] = model._tokenizer.stop_tokens
    stream, tokens = model.generate(prompt, arguments.max_new_tokens, **options), []

    def counted() -> Iterator[int]:
        for token in stream:
            tokens.append(token)
            yield token

    for piece in model._tokenizer.pieces(counted(), () if is_chat else prompt):
        # A terminal would obey a control character that the model writes.
        print(_CONTROLS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    if model.context_length and len(prompt) + len(tokens) > model.context_length:
        _note(f"stopped at the end of the model's context, {model.context_length} tokens")
    elif len(tokens) == arguments.max_new_tokens:
        _note(f"stopped after {len(tokens)} tokens; --max-new-tokens allows more")
    return model.decode(tokens)


def _note(text: str) -> None:
    print(f"tynx: {text}", file=sys.stderr)
