"""Moving blocks between instances."""
