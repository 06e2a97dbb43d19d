"""Measuring: the load client, the benchmarks, and fitting a cost profile."""
