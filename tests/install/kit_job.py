"""The conformance kit, without pytest: `python kit_job.py BACKEND`."""

import sys

import tynx.testing

report = tynx.testing.check_backend(sys.argv[1], decompositions=False)
print(report)
sys.exit(1 if report.failures or not report.passed else 0)
