"""Speed and memory, measured through the public API. See docs/reference/benchmarks.md."""
