"""These tests use the best adapter there is, which in CI is a software one."""

import os

os.environ["TYNX_WGPU_ALLOW_SOFTWARE"] = "1"
