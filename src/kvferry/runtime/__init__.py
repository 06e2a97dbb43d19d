"""Hosting the roles: in this process, in its children, or in Ray actors."""
