"""The Responses API's state: stored responses, and those that run in the background.

`routes` has the handlers. `history` loads what a request refers to, and `owners` decides who may.
`holder` keeps this gateway's leases and takes over lapsed ones. `background` runs one response into
the store, in the forms of `records`, and `event_stream` sends it from there to a client.
"""
