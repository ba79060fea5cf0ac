"""Run with `python -m benchmarks`, after `pip install ".[bench]"`."""
