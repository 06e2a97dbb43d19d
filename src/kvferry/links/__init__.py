"""Links between roles: they deliver in order, or break."""
