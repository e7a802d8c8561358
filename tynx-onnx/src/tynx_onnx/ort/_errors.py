"""ONNX Runtime's exceptions, and which of them each of tynx's becomes."""

from __future__ import annotations

from tynx_onnx._ir.errors import InvalidModelError, UnsupportedOperatorError


class _StatusError(Exception):
    """Programs match on the start of the message too, so that is ONNX Runtime's."""

    _status = ""

    def __init_subclass__(cls, status: str) -> None:
        cls._status = status

    @classmethod
    def _of(cls, cause: object) -> _StatusError:
        return cls(f"[ONNXRuntimeError] : {cls._status} : {cause}")


class Fail(_StatusError, status="1 : FAIL"): ...


class InvalidArgument(_StatusError, status="2 : INVALID_ARGUMENT"): ...


class NoSuchFile(_StatusError, status="3 : NO_SUCHFILE"): ...


class NoModel(_StatusError, status="4 : NO_MODEL"): ...


class EngineError(_StatusError, status="5 : ENGINE_ERROR"): ...


class RuntimeException(_StatusError, status="6 : RUNTIME_EXCEPTION"): ...


class InvalidProtobuf(_StatusError, status="7 : INVALID_PROTOBUF"): ...


class ModelLoaded(_StatusError, status="8 : MODEL_LOADED"): ...


class NotImplemented(_StatusError, status="9 : NOT_IMPLEMENTED"): ...


class InvalidGraph(_StatusError, status="10 : INVALID_GRAPH"): ...


class EPFail(_StatusError, status="11 : EP_FAIL"): ...


class ModelLoadCanceled(_StatusError, status="12 : MODEL_LOAD_CANCELED"): ...


class ModelRequiresCompilation(_StatusError, status="13 : MODEL_REQUIRES_COMPILATION"): ...


class NotFound(_StatusError, status="14 : NOT_FOUND"): ...


def load_failure(error: Exception) -> Exception:
    if isinstance(error, FileNotFoundError):
        return NoSuchFile._of(error)
    if isinstance(error, UnsupportedOperatorError):
        return NotImplemented._of(error)
    if isinstance(error, InvalidModelError):
        is_unreadable = str(error).startswith("expected an ONNX")
        return (InvalidProtobuf if is_unreadable else InvalidGraph)._of(error)
    return Fail._of(error)
