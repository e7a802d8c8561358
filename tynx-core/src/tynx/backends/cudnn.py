"""cuDNN's switches. It is a module because scripts import it as one."""

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available"]

allow_tf32 = benchmark = deterministic = enabled = False


def is_available() -> bool:
    """False."""
    return False
