"""An instance's process: one engine, its links, and its block traffic."""
