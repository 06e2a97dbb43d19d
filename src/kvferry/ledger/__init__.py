"""A gateway's decisions: the tokens of each request, and the attempts that produce them."""
