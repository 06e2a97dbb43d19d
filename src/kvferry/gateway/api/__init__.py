"""The routes. `serving` runs the adapters: `chat`, `completions`, `llumnix`, `messages/` and
`responses/`. `stored/` adds the state of the Responses API.
"""
