"""Texts as the feeds of a language model's graph, each with an empty cache."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import tynx
from tynx_onnx._commands.feeds import Array
from tynx_onnx._language.examples import Reader
from tynx_onnx._language.folder import Folder
from tynx_onnx._language.model import LanguageModel
from tynx_onnx._language.text import Tokenizer
from tynx_onnx._language.wiring import BRANCH, LOGITS_TO_KEEP
from tynx_onnx._runtime.session import Session

_RANDOM_TOKENS = 32
_MAX_TOKENS = 256


def language_feeds(
    arguments: argparse.Namespace, folder: Folder, session: Session
) -> list[dict[str, Array]]:
    """Up to `--samples` texts of `--data`, or without it one of random tokens."""
    network, random = LanguageModel(session)._network(False), np.random.default_rng(arguments.seed)
    wiring = network.wiring
    if arguments.data:
        reader = Reader(Tokenizer(folder), folder.context_length, arguments.max_length)
        examples = reader.read(Path(arguments.data), arguments.encoding)
        chosen = random.permutation(len(examples))[: arguments.samples]
        texts = [examples[index].tokens[: arguments.max_length or _MAX_TOKENS] for index in chosen]
    else:
        length = min(_RANDOM_TOKENS, folder.context_length or _RANDOM_TOKENS)
        texts = [random.integers(wiring.vocabulary or 2, size=length).tolist()]
    settings = {BRANCH: np.array([False])} | dict.fromkeys(LOGITS_TO_KEEP, np.array(0))
    fixed = {name: value for name, value in settings.items() if name in wiring.inputs}
    pasts = [slot.past.name for slot in wiring.slots.values()]
    feeds = []
    for tokens in texts:
        ids = tynx.tensor([tokens[:1] if wiring.takes_one_token else tokens], device=network.device)
        values = zip(
            [*network.leading, *pasts], [*network._whole(ids), *network.empty_cache(1)], strict=True
        )
        feeds.append(fixed | {name: value.numpy() for name, value in values})
    return feeds
