"""Many instances of a language model as one server.

kvferry's public surface is its commands, settings, routes and file formats. Python modules are
internal unless the docs name them.
"""
