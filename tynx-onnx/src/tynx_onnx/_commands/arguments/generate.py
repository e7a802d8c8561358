"""`tynx generate`."""

from __future__ import annotations

from typing import Any

from tynx_onnx._commands.parsing import (
    add_backend,
    command,
    count,
    not_negative,
    number,
    positive,
    whole,
)


def add_to(commands: Any) -> None:
    summary, folder = "ask a language model, or chat with it", "a language model's folder"
    parser = command(commands, "generate", "generating", summary, model=folder)
    add = parser.add_argument
    add("prompt", nargs="?", help="what to ask; without it, each line of input is a turn of a chat")
    add("--system", metavar="TEXT", help="the chat's system message")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    longest = "the longest answer (default 512)"
    add(
        "-n", "--max-new-tokens", "--max-tokens", type=count, default=512, metavar="N", help=longest
    )
    add_backend(parser)

    add = parser.add_argument_group("sampling").add_argument
    add(
        "--temperature",
        type=not_negative,
        default=0.0,
        metavar="X",
        help="default 0: the likeliest",
    )
    add("--top-k", type=whole, default=0, metavar="N", help="draw from the N likeliest tokens")
    share = number(float, "a fraction above 0, up to 1", lambda x: 0 < x <= 1)
    add("--top-p", type=share, default=1.0, metavar="X", help="draw from this much probability")
    discourages = "above 1, it discourages tokens that have come before"
    add("--repetition-penalty", type=positive, default=1.0, metavar="X", help=discourages)
