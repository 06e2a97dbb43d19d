"""Policies, which choose where each request runs and when it migrates."""
