"""The response store, which all gateways share: `backend` is its interface, `sqlite` and `redis`
implement it, and `client` calls either from the event loop.
"""
