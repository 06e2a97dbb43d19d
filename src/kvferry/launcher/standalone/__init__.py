"""`kvferry scheduler`, `gateway` and `instance`: the roles of `serve`, with no common parent."""
