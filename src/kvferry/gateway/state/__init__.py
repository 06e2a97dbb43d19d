"""The gateway's decisions: each request's tokens, and the attempts that produce them."""
