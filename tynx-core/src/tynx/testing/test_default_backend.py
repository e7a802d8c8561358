"""What `pytest --pyargs tynx.testing` runs: the kit, on the backend that TYNX_BACKEND names."""

from tynx.testing import conformance_test

test_conformance = conformance_test()
