"""`serve`: starts the roles as processes or Ray actors, and restarts them."""
