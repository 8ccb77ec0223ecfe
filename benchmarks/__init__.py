"""Benchmarks of speed and memory. Run each from the repository root, as `python -m benchmarks.NAME`."""
