"""How kvferry's processes talk to each other: framing, authentication and control calls."""
