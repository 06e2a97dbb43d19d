"""The production roles, hosted in virtual time."""
