"""Speed and memory, measured through the public API. See docs/benchmarks.md."""
