"""The exceptions that loading and training a model can raise."""

from __future__ import annotations


class InvalidModelError(ValueError):
    """The file is not an ONNX model, or breaks the format's rules or tynx's limits."""


class UnsupportedOperatorError(NotImplementedError):
    """The model has operators, or forms of them, that tynx cannot run. All are listed."""


class NotTrainableError(RuntimeError):
    """An output has no parameter to train, or a parameter can get no gradient."""


class ExportError(RuntimeError):
    """A module cannot be written as ONNX, or not with the dynamic axes that were asked for."""


def located(error: Exception, where: str) -> Exception:
    """The same kind of exception, with a message that starts by saying where it arose."""
    message = f"{where}: {error}"
    for kind in type(error).__mro__:
        if kind.__module__ == "builtins" or kind.__module__.startswith("tynx"):
            try:
                relocated: Exception = kind(message)
            except TypeError:
                continue
            return relocated
    return RuntimeError(message)


class ConversionError(ValueError):
    """A target language, or another opset, cannot express the model exactly."""
