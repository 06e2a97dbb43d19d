"""Whose key a request has, what that allows, and keeping up with the tenants file."""
