"""What a line of tuning data says, in the forms that data sets commonly have."""

from __future__ import annotations

from typing import Any, TypeAlias
from unicodedata import normalize

Chat: TypeAlias = list[dict[str, Any]]

_CHAT_KEYS = ("messages", "conversations", "conversation")
_PAIR_KEYS = (
    *(("prompt", "completion"), ("prompt", "response"), ("question", "answer")),
    *(("instruction", "output"), ("instruction", "response"), ("input", "output")),
)
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's entries that are not null, under lower-case keys."""
    if not isinstance(value, dict):
        raise ValueError(f"expected {what} to be an object, got {_shown(value)}")
    fields = {key.strip().lower(): item for key, item in value.items() if item is not None}
    if len(fields) < sum(item is not None for item in value.values()):
        raise ValueError(f"expected each key of {what} once, got {list(value)}")
    return fields


def parse(fields: dict[str, Any]) -> Chat | str:
    """A chat, which a prompt and its completion become too, or plain text."""
    system = _text(fields.get("system", ""), "system")
    opening: Chat = [{"role": "system", "content": system}] if system else []
    for key in _CHAT_KEYS:
        if key in fields:
            return _answered(opening + _messages(fields[key], key))
    for asks, answers in _PAIR_KEYS:
        if asks in fields and answers in fields:
            details = [_text(fields.get(k, ""), k) for k in ("input", "context") if k != asks]
            question = _side(fields[asks], asks, "user", list(filter(None, details)))
            earlier = [message | {"weight": 0} for message in question]
            return _answered(opening + earlier + _side(fields[answers], answers, "assistant", []))
    if "text" in fields and not any(key in fields for pair in _PAIR_KEYS for key in pair):
        if not (text := _text(fields["text"], "text")).strip():
            raise ValueError('expected some "text", got none')
        return text
    raise ValueError(
        f'expected "messages", "prompt" and "completion", or "text"; got {list(fields)[:6]}'
    )


def _side(value: Any, key: str, role: str, details: list[str]) -> Chat:
    if isinstance(value, list):
        return _messages(value, key)
    return [{"role": role, "content": "\n\n".join([_text(value, key), *details])}]


def _messages(value: Any, key: str) -> Chat:
    if not isinstance(value, list):
        raise ValueError(f'expected "{key}" to be a list of messages, got {_shown(value)}')
    return [_message(item, f"message {number}") for number, item in enumerate(value, 1)]


def _message(value: Any, what: str) -> dict[str, Any]:
    fields = fields_of(value, what)
    given, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    role = _ROLES.get(given.strip().lower()) if isinstance(given, str) else None
    if role is None:
        raise ValueError(
            f'{what}: expected the "role" system, user, assistant or tool; got {_shown(given)}'
        )
    if content is None and not fields.get("tool_calls"):
        raise ValueError(f'expected {what} to have a "content", got the keys {list(fields)}')
    if isinstance(content, list):
        content = "".join(_text(fields_of(part, "a part").get("text"), "text") for part in content)
    return fields | {"role": role, "content": _text("" if content is None else content, "content")}


def _answered(chat: Chat) -> Chat:
    answers = [message for message in chat if is_learned(message)]
    if not answers:
        raise ValueError("expected an answer from the assistant to learn, got none")
    if not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
        raise ValueError("expected an answer to learn, got an empty one")
    return chat


def is_learned(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1) != 0)


def _text(value: Any, key: str) -> str:
    if type(value) not in (str, int):
        raise ValueError(f'expected "{key}" to be text in quotes, got {_shown(value)}')
    return normalize("NFC", str(value))  # As a keyboard types the question later.


def _shown(value: Any) -> str:
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
