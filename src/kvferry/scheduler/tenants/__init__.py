"""Tenants: their limits across the cluster, and their shares of each pool."""
