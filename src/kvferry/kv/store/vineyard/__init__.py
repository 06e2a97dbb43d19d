"""Vineyard, for the instances of one machine.

Its client holds the GIL while it waits for the server, so a frozen server would freeze the
instance. That is why `client` runs in a process of its own, behind `proxy`.
"""
