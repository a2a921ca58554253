"""Run these from the repository's root, as `python -m benchmarks.speed`."""
