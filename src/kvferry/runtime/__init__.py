"""Hosting the roles: gateway and scheduler in this process, and each instance in a child."""
