"""The HTTP server, with its limits and access checks."""
