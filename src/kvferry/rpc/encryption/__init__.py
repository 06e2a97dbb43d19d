"""Encryption between nodes. It is imported on first use, since one machine needs none."""
