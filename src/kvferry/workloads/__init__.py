"""Requests to play, and what became of them: traces, synthetic workloads, records and reports."""
