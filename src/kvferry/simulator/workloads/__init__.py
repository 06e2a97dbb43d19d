"""Traces and synthetic workloads, and the figures and reports of a run."""
