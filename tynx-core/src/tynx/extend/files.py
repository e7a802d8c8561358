"""Writing a file so that a crash leaves the old one whole, and naming a file of the wrong kind."""

from tynx._files import HEAD_BYTES, PathLike, destination, durably, looks_like, replacing

__all__ = ["HEAD_BYTES", "PathLike", "destination", "durably", "looks_like", "replacing"]
