"""Side-by-side measurements of tynx and its peers. Run `python -m benchmarks --help`."""
