"""The switches of `torch.backends`, for scripts that set them. They change nothing in tynx.

tynx's own backends are listed by `tynx.available_backends`.
"""

from types import SimpleNamespace

from tynx.backends import cudnn

__all__ = ["cuda", "cudnn", "mps"]


def _absent() -> bool:
    return False


cuda = SimpleNamespace(is_built=_absent, matmul=SimpleNamespace(allow_tf32=False))
mps = SimpleNamespace(is_available=_absent, is_built=_absent)
