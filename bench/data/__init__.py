"""The requests that the benchmarks send."""
