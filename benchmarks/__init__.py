"""Benchmarks. Run them from the repository's root with `python -m benchmarks`."""
