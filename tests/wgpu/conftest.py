"""These tests use the best adapter there is, which in CI is a software one."""

import os

import pytest

from support import wgpu_adapters
from tynx_backend_wgpu import tynx_backend
from tynx_backend_wgpu._kernels import matrices
from tynx_backend_wgpu._schedule import Kernels

os.environ["TYNX_WGPU_ALLOW_SOFTWARE"] = "1"


@pytest.fixture(autouse=True, scope="package")
def every_kernel_is_translated():
    """Whatever kernel a test makes must be valid for Metal, DirectX 12 and Vulkan."""
    seen, get = set(), Kernels.get

    def translating(self, launches):
        for wgsl in {launch.wgsl for launch in launches} - seen:
            wgpu_adapters.translations(wgsl)
            seen.add(wgsl)
        return get(self, launches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernels, "get", translating)
        yield


@pytest.fixture
def with_matrix_units(monkeypatch):
    if "matrix units" in tynx_backend(None).adapter.features:
        return tynx_backend(None)
    monkeypatch.setattr(matrices, "Matrices", wgpu_adapters.EmulatedMatrices)
    return wgpu_adapters.apple()
