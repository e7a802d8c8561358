"""Cuts large tensor payloads out of a serialised model before protobuf parses it.

Parsing copies every byte, so a plain `onnx.load` needs twice the model's size before a single
weight is in place. Here each large payload is replaced by a note of where it lies in the file.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import TypeAlias

from tynx_onnx._ir.errors import InvalidModelError
from tynx_onnx._ir.limits import MAX_NESTING
from tynx_onnx._ir.package import TensorProto

Bytes: TypeAlias = bytes | mmap.mmap

SPAN_KEY = "tynx.span"
"""The `external_data` key whose value, "offset length", locates a payload that was cut out."""

_LARGE = 4096
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FLOAT_DATA, _RAW_DATA = 4, 9
_LISTS = (7, 8, 9)  # An attribute with floats, ints or strings has no tensor, and may be long.

# For each message, the fields that can lead to a tensor, by their numbers in onnx.proto.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}


class TruncatedError(InvalidModelError):
    """A field runs past the end of the message that holds it."""


def without_payloads(data: Bytes) -> bytes:
    """The serialised model, with each large payload replaced by a `SPAN_KEY` entry."""
    return _strip(data, 0, len(data), "model", 0)


def _strip(data: Bytes, start: int, end: int, message: str, depth: int) -> bytes:
    if message == "tensor":
        return _strip_tensor(data, start, end)
    if depth > 3 * MAX_NESTING + 4:
        raise InvalidModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
    children = _CHILDREN[message]
    pieces = []
    copied = start
    until = _LISTS if message == "attribute" else ()
    for number, field_start, body, field_end in _delimited_fields(data, start, end, until):
        if field_end - body >= _LARGE and number in children:
            child = _strip(data, body, field_end, children[number], depth + 1)
            header = _encode_varint(number << 3 | _DELIMITED) + _encode_varint(len(child))
            pieces += [data[copied:field_start], header, child]
            copied = field_end
    pieces.append(data[copied:end])
    return b"".join(pieces)


def _strip_tensor(data: Bytes, start: int, end: int) -> bytes:
    # Packed `float_data` has the same bytes as `raw_data` would.
    payloads = [
        field
        for field in _delimited_fields(data, start, end)
        if field[0] in (_RAW_DATA, _FLOAT_DATA)
    ]
    if len(payloads) != 1:
        return data[start:end]
    _, field_start, body, field_end = payloads[0]
    note = TensorProto()
    note.external_data.add(key=SPAN_KEY, value=f"{body} {field_end - body}")
    return b"".join([data[start:field_start], data[field_end:end], note.SerializeToString()])


def _delimited_fields(
    data: Bytes, position: int, end: int, until: tuple[int, ...] = ()
) -> Iterator[tuple[int, int, int, int]]:
    """Yield the number, start, start of the body and end of each length-delimited field."""
    while position < end:
        start = position
        tag, position = _decode_varint(data, position, end)
        if tag >> 3 in until:
            return
        wire_type = tag & 7
        if tag < 8 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise InvalidModelError(f"byte {start} does not start a protobuf field")
        if wire_type == _VARINT:
            _, position = _decode_varint(data, position, end)
            continue
        if wire_type == _DELIMITED:
            length, position = _decode_varint(data, position, end)
        else:
            length = 8 if wire_type == _FIXED64 else 4
        if position + length > end:
            raise TruncatedError(
                f"the field at byte {start} needs {length} bytes, and {end - position} remain"
            )
        if wire_type == _DELIMITED:
            yield tag >> 3, start, position, position + length
        position += length


def _decode_varint(data: Bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError(f"it ends inside a number, at byte {position}")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise InvalidModelError(f"the number before byte {position} is longer than 10 bytes")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
