from support.two_backends import BesideFlex
from tynx.testing import conformance_test

test_wgpu = conformance_test("wgpu")


class TestWgpuBesideFlex(BesideFlex):
    other = "wgpu"
