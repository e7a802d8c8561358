"""Finds external data, and keeps a model from reading files outside its own folder."""

from __future__ import annotations

from pathlib import Path, PurePosixPath, PureWindowsPath

from tynx_onnx._ir.errors import InvalidModelError


def locate(model_path: Path | None, location: str) -> Path:
    """The real path of the data file that the model calls `location`."""
    if model_path is None:
        raise InvalidModelError(
            f"its data is in the external file {location!r}; load the model by its path, so that "
            "the file can be found"
        )
    if not location or "\0" in location:
        raise InvalidModelError(f"expected the name of an external data file, got {location!r}")
    folder = model_path.parent
    outside = f"its external data {location!r} is outside the model's folder {str(folder)!r}"
    windows = PureWindowsPath(location)
    if PurePosixPath(location).is_absolute() or windows.anchor:
        raise InvalidModelError(f"{outside}: the path is absolute")
    if ".." in windows.parts:
        raise InvalidModelError(f"{outside}: the path has '..'")

    # A model reached through a link may have its data beside the link or beside the real file.
    real_model = model_path.resolve()
    candidates = [folder / location, real_model.parent / location]
    found = next((path for path in candidates if path.exists()), None)
    if found is None:
        raise FileNotFoundError(
            f"its external data file {str(candidates[0])!r} is missing; it must be copied along "
            "with the model"
        )
    real = found.resolve()
    if not (
        real.is_relative_to(folder.resolve())
        or (found is candidates[1] and real.is_relative_to(real_model.parent))
        or _share_a_hub_cache(model_path, real_model, real)
    ):
        raise InvalidModelError(f"{outside}: it is a link to {str(real)!r}")
    if not real.is_file():
        raise InvalidModelError(f"its external data {str(found)!r} is not a regular file")
    return real


def _share_a_hub_cache(model_path: Path, real_model: Path, real_data: Path) -> bool:
    """In a Hugging Face cache, each file of `snapshots/` is a link into the `blobs/` beside it.

    A blob may in turn be a link into the `blobs/` that the cache's repositories share.
    """
    for folder in model_path.parent.resolve().parents:
        if folder.name == "snapshots":
            own, shared = folder.parent / "blobs", folder.parent.parent / "blobs"
            is_repository = "--" in folder.parent.name
            if all(
                path.parent == own or (is_repository and path.parent.parent == shared)
                for path in (real_model, real_data)
            ):
                return True
    return False
