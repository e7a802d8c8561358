"""Exceptions and warnings. Operand errors are also RuntimeErrors, which PyTorch code catches."""


class OperandError(RuntimeError):
    """An operation got tensors or settings that it cannot take."""


class ShapeError(OperandError, ValueError):
    """Shapes, ranks or sizes do not fit an operation."""


class DTypeError(OperandError, TypeError):
    """A dtype does not fit an operation."""


class CaptureError(RuntimeError):
    """A function cannot be captured as one graph."""


class CaptureWarning(UserWarning):
    """A compiled function runs eagerly, because it cannot be captured."""
